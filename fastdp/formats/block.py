"""Block: a message of a text file as plain Python values, which are quick to read."""

from typing import Any

from fastdp.formats import dialects

# The old form of a net file has these in the data layer's own block, and not in transform_param.
OLD_TRANSFORM = ("scale", "mean_file", "crop_size", "mirror")


class Block:
    """A field is an attribute, with Caffe's default, and `in` tells whether the file sets it.

    `kind` names a message of caffe.proto. The value of an enum is its name.
    """

    def __init__(self, kind: str, **given: Any) -> None:
        self.kind = kind
        self.given = given
        self.__dict__.update(given)

    @staticmethod
    def of(message: Any) -> "Block":
        given = {
            field.name: [_plain(field, x) for x in value]
            if field.is_repeated
            else _plain(field, value)
            for field, value in message.ListFields()
        }
        return Block(message.DESCRIPTOR.name, **given)

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def __getattr__(self, name: str) -> Any:
        # copy and pickle look for methods before they have set `kind`.
        message = dialects.text().get(self.__dict__.get("kind", ""))
        if not message or name not in message.DESCRIPTOR.fields_by_name:
            raise AttributeError(name)
        field = message.DESCRIPTOR.fields_by_name[name]
        default = [] if field.is_repeated else _plain(field, getattr(message(), name))
        self.__dict__[name] = default  # layers read their settings in every pass
        return default

    def changed(self, **fields: Any) -> "Block":
        return Block(self.kind, **self.given | fields)

    def as_dict(self) -> dict[str, Any]:
        """The fields that the file sets, with each block among them as a dict too."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return [plain(item) for item in value]
            return value.as_dict() if isinstance(value, Block) else value

        return {name: plain(value) for name, value in self.given.items()}


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return Block.of(value) if field.message_type else value
