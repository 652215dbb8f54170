"""Reading solver files: Caffe's own results, files as people save them, and faults."""

import codecs
import dataclasses
import json
import pickle
import re
import warnings
from pathlib import Path

import pytest

from fastdp import FastdpError, SolverConfig
from fastdp.formats import solver_text
from fastdp.solver.config import reader

DATA = Path(__file__).parents[1] / "data"
PUBLIC = Path(__file__).parents[4] / "shared" / "caffe" / "solvers"
needs_public_files = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"{PUBLIC} is absent")

CLEAN = """\
net: "nets/my net.py"  # the model
type: "Adam"
base_lr: 1e-3
momentum: 0.9
lr_policy: "multistep"
gamma: 0.1
stepvalue: [2000, 4000]
max_iter: 100000
test_initialization: false
solver_mode: GPU
"""
CLEAN_CONFIG = SolverConfig(
    net="nets/my net.py",
    type="Adam",
    base_lr=0.001,
    momentum=0.9,
    lr_policy="multistep",
    gamma=0.1,
    stepvalue=[2000, 4000],
    max_iter=100000,
    test_initialization=False,
    solver_mode="GPU",
)


def saved(tmp_path, content):
    path = tmp_path / "solver.prototxt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def public(name):
    return json.loads((PUBLIC / name).read_text()) if PUBLIC.is_dir() else {}


@needs_public_files
@pytest.mark.parametrize(("name", "caffe"), public("expected.json").items())
def test_public_file_gives_what_caffe_reads(name, caffe):
    rejected = caffe.get("rejected", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = SolverConfig.from_file(PUBLIC / name)

    expected = dict(caffe.get("fields") or caffe["fields_without_rejected"])
    expected.pop("solver_type", None)
    expected["type"] = caffe["effective_type"]
    if "net_param" in expected:
        assert expected["net_param"]["name"] in config.net_param
        expected["net_param"] = config.net_param
    ignored = [field for field in rejected if not hasattr(config, field)]
    for field in rejected.keys() - ignored:
        values = [json.loads(value) for value in rejected[field]]
        expected[field] = values if field.startswith("stage") else values[0]
    assert config == SolverConfig(**expected)
    assert len(caught) == bool(ignored)
    assert all(field in str(caught[0].message) for field in ignored)


@needs_public_files
@pytest.mark.filterwarnings("ignore:.*is not set")
def test_syntax_that_caffe_accepts_means_the_same():
    # Caffe parses these, but can't train with them.
    out_of_range = {"base_lr: - 0.1": "-0.1 is out of range", "base_lr: inf": "inf is out of range"}
    accepted = [case for case in public("syntax_edge_cases.json") if case["accepted"]]
    assert len(accepted) > 15
    for case in accepted:
        text = case["text"] + "\nstepsize: 1"
        if case["text"] in out_of_range:
            with pytest.raises(FastdpError, match=out_of_range[case["text"]]):
                SolverConfig.from_text(text)
        else:
            expected = SolverConfig(**case["fields_after_upgrade"], stepsize=1)
            assert SolverConfig.from_text(text) == expected


def test_file_pasted_from_a_web_page():
    assert SolverConfig.from_file(DATA / "pasted_from_a_web_page.prototxt") == SolverConfig(
        net="enet_train.prototxt",
        test_iter=[1],
        test_interval=10000000,
        base_lr=1e-5,
        lr_policy="multistep",
        gamma=0.1,
        stepvalue=[10000, 30000, 50000],
        display=20,
        momentum=0.9,
        max_iter=70000,
        weight_decay=0.0002,
        snapshot=5000,
        snapshot_prefix="snapshots/enet",
        solver_mode="GPU",
        type="Adam",
    )


CURLY = re.sub(r'"(.*?)"', "\u201c\\1\u201d", CLEAN)
VARIANTS = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16-no-mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "gbk-comment": CLEAN.replace("the model", "\u5b66\u4e60\u7387 \u201c").encode("gbk"),
    "shift-jis-comment": CLEAN.replace("the model", "\u8868\u80fd").encode("shift_jis"),
    "latin-1-comment": CLEAN.replace("the model", "mod\u00e8le, l'\u00e9t\u00e9").encode("latin-1"),
    "no-break-spaces": CLEAN.replace(" ", "\u00a0"),
    "zero-width-spaces": CLEAN.replace(":", "\u200b:"),
    "curly-quotes": CURLY,
    "curly-single-quotes": re.sub(r'"(.*?)"', "\u2018\\1\u2019", CLEAN),
    "half-curly-quotes": CLEAN.replace(': "', ": \u201c"),
    "windows-1252": CURLY.replace(" ", "\u00a0").replace("-", "\u2013").encode("cp1252"),
    "minus-sign": CLEAN.replace("-", "\u2212"),
    "full-width-colons": CLEAN.replace(": ", "\uff1a"),
    "full-width-letters": CLEAN.replace("dam", "\uff44\uff41\uff4d"),
    "colour-codes": CLEAN.replace("gamma", "\x1b[1;32mgamma\x1b[0m"),
    "markdown-fence": f"```protobuf\n{CLEAN}```\n",
    "lower-case": CLEAN.lower(),
    "upper-case": CLEAN.replace("multistep", "MULTISTEP").replace("false", "FALSE"),
    "no-quotes": CLEAN.replace('"Adam"', "adam").replace('"multistep"', "multistep"),
    "legacy-type": CLEAN.replace('type: "Adam"', "solver_type: adam"),
    "exponents": CLEAN.replace("100000", "1e5").replace("[2000, 4000]", "[2e3,4000.0]"),
    "value-on-next-line": CLEAN.replace(": ", ":\n  "),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.filterwarnings("error")
def test_file_as_people_save_it(tmp_path, name):
    assert SolverConfig.from_file(saved(tmp_path, VARIANTS[name])) == CLEAN_CONFIG


def test_strings_keep_what_is_in_them():
    config = SolverConfig.from_text(
        'snapshot_prefix: "caf\u00e9 #1, \u201cit\'s\u201d\u2013{x}" # c'
    )
    assert config.snapshot_prefix == "caf\u00e9 #1, \u201cit's\u201d\u2013{x}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("base_rl: 0.1", 'unknown field "base_rl". Did you mean "base_lr"'),
        ("Base_LR: 0.1", 'Did you mean "base_lr"'),
        ("display: 5", "display: already set on line 2. Remove one"),
        ("base_lr: 0,01", 'base_lr: "0,01" has a decimal comma. Write 0.01'),
        ("stagelr: [0,01, 0,001]", "stagelr: .* decimal comma"),
        ("max_iter: 10,000", "max_iter: .* Write one number as 10000"),
        ("stepvalue: [10,000, 20,000]", "stepvalue: .* Write one number as 10000"),
        ("max_iter: 10.000", "max_iter: .* ambiguous.* 10000"),
        ("max_iter: 10 000", 'max_iter: unexpected "000"'),
        ("max_iter: 1.5", "max_iter: expected a whole number"),
        ("max_iter: 1e999", "max_iter: .* out of range"),
        ("max_iter: -1", "max_iter: -1 is out of range. Use 0 or more"),
        ("max_iter: [1, 2]", "max_iter: takes one value"),
        ("max_iter { }", "max_iter: takes a value"),
        ("max_iter:", "max_iter: has no value"),
        ("max_iter = 3", 'max_iter: expected ":"'),
        ("stepvalue: 1, 2", "stepvalue: .* in brackets"),
        ("momentum: 9", r"momentum: 9.0 is out of range. Use .* like 0.9"),
        ("base_lr: nan", "base_lr: nan is out of range"),
        ("base_lr: 1e39", "base_lr: .* out of range"),
        ("base_lr: O.1", "base_lr: expected a number"),
        ("iter_size: 0", "iter_size: 0 is out of range"),
        ("average_loss: 0", "average_loss: 0 is out of range"),
        ('type: "Adma"', 'type: unknown value "Adma". Did you mean "Adam"'),
        ("solver_mode: GUP", "solver_mode: unknown value .* CPU, GPU"),
        ("debug_info: yes", "debug_info: expected true or false"),
        ('lr_policy: "step"', "stepsize: .* needs a stepsize"),
        ('lr_policy: "poly"', "max_iter: .* needs a max_iter"),
        ('lr_policy: "exp" gamma: -1', "gamma: .* out of range"),
        ('lr_policy: "multifixed" stagelr: 1', "stagelr: .* got 1 and 0"),
        ('type: "RMSProp" momentum: 0.9', "momentum: RMSProp has no momentum"),
        ('type: "AdamW" regularization_type: "L1"', "regularization_type: AdamW has no L1"),
        ('type: "Adam" solver_type: ADAM', "solver_type: .* Remove solver_type"),
        ('net: "a.py" train_net: "b.py"', "train_net: net already gives the net"),
        ("warmup_iter: 5 rampup_interval: 5", "rampup_interval: .* Remove one"),
        ('net: "a.py', "net: a quote is never closed"),
        ('net: "C:\\data\\net.py"', "net: .* backslash"),
        ("net_param { layer {", "net_param: a brace is never closed"),
        ("test_state { snapshot: 1 }", 'unknown field "snapshot"'),
        ("// note", "Comments begin with #"),
        ("layer { }", "looks like a net file"),
        ("larc_turbo: true", "larc_turbo: turns on a variant of LARC"),
        ("larc: true local_lr_auto: true", "larc: local_lr_auto already gives"),
        ('local_lr_auto: true type: "AdaGrad"', "local_lr_auto: LARS needs"),
        ('larc: true type: "AdamW"', "larc: LARC has no rule"),
        ('larc_policy: "cap"', "larc_policy: unknown value"),
        ('momentum_policy: "poly"', "momentum_policy: turns on a momentum schedule"),
        ("solver_data_type: FLOAT16", "solver_data_type: turns on"),
        ("max_lr: 0.1", "max_lr: turns on a cyclical rate"),
        ('lr_policy: "triangular"', 'lr_policy: "triangular" comes from a fork'),
        ('type: "SAG"', 'type: "SAG" comes from a fork'),
        ("\x1b[2Jx: 1", r'unexpected "\\x1b"'),
    ],
)
def test_fault_names_file_line_and_field(tmp_path, line, message):
    path = saved(tmp_path, f"# heading\r\ndisplay: 1\r\n{line}\r\nsnapshot: 1\r\n")
    with pytest.raises(FastdpError, match=f"^{re.escape(str(path))}:3: .*{message}") as caught:
        SolverConfig.from_file(path)
    assert isinstance(caught.value, ValueError)


def test_path_in_an_unknown_encoding_is_not_guessed(tmp_path):
    with pytest.raises(FastdpError, match=r":1: net: .* Save the file as UTF-8"):
        SolverConfig.from_file(saved(tmp_path, 'net: "caf\u00e9.py"'.encode("latin-1")))


def test_files_that_are_not_solver_files(tmp_path):
    with pytest.raises(FastdpError, match="No such file"):
        SolverConfig.from_file(tmp_path / "absent")
    with pytest.raises(FastdpError, match="it is empty"):
        SolverConfig.from_file(saved(tmp_path, "# nothing\n"))
    with pytest.raises(FastdpError, match="binary file"):
        SolverConfig.from_file(DATA / "caffe_snapshots" / "sgd_multistep_iter_13.caffemodel")


def test_limits(tmp_path):
    with pytest.raises(FastdpError, match="limit of 1 MiB"):
        SolverConfig.from_file(saved(tmp_path, "#" * (solver_text.MAX_SIZE + 1)))
    with pytest.raises(FastdpError, match="limit of 32"):
        SolverConfig.from_text("net_param {" + "a {" * 100000)
    assert SolverConfig.from_text("net_param {" + "a {" * 31 + "}" * 32).net_param


@pytest.mark.parametrize(
    ("text", "warning", "cure"),
    [
        ('type: "Adam"', "momentum is not set.* beta1 = 0", "momentum: 0"),
        ('type: "AdaDelta"', "momentum is not set.* rho = 0", "momentum: 0.9"),
        ('base_lr: 1 lr_policy: "step" stepsize: 5', "gamma is not set", "gamma: 0.1"),
        ('base_lr: 1 lr_policy: "poly" max_iter: 5', "power is not set", "power: 1"),
        ('base_lr: 1 lr_policy: "multistep" gamma: 0.1', "no stepvalue", "stepvalue: 3"),
        ('lr_policy: "fixed"', "base_lr is not set", "base_lr: 0"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_trap_warns_once_until_it_is_cured(text, warning, cure):
    with pytest.warns(UserWarning, match=warning) as caught:
        SolverConfig.from_text(text)
    assert [w.filename for w in caught] == [__file__]
    SolverConfig.from_text(f"{text} {cure}")


def test_settings_replace_the_file(tmp_path):
    settings = ["base_lr=0.5", "stepvalue=1,2", "solver_type=nesterov", 'snapshot_prefix=a "b"\\#']
    assert reader.read_file(SolverConfig, saved(tmp_path, CLEAN), settings) == dataclasses.replace(
        CLEAN_CONFIG, base_lr=0.5, stepvalue=[1, 2], type="Nesterov", snapshot_prefix='a "b"\\#'
    )
    assert reader.read_file(SolverConfig, saved(tmp_path, CLEAN), ["test_iter="]).test_iter == []
    for setting, message in [
        ("momentum=2", "^--set momentum=2: momentum: 2.0 is out of range"),
        ("momentun=0.5", 'Did you mean "momentum"'),
        ("momentum", "takes field=value"),
    ]:
        with pytest.raises(FastdpError, match=message):
            reader.read_file(SolverConfig, saved(tmp_path, CLEAN), [setting])


def test_config_made_in_python_is_checked_alike():
    config = SolverConfig(type="nesterov", max_iter=1e5, stepvalue=(1, 2), net=Path("net.py"))
    assert (config.type, config.stepvalue, config.net) == ("Nesterov", [1, 2], "net.py")
    assert type(config.max_iter) is int
    assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(FastdpError, match=r"base_lr: expected a number, got '0\.1'"):
        SolverConfig(base_lr="0.1")
    with pytest.raises(AttributeError):
        config.base_rl = 0.1


def test_config_pickled_by_version_0_1_0_loads():
    config = pickle.loads((DATA / "config_0.1.0.pickle").read_bytes())
    assert config == SolverConfig(base_lr=0.5, lr_policy="fixed", stepvalue=[1, 2])
