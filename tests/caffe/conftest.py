from tests.netfile.conftest import data_folder, in_data_folder, mode, own_import_path

__all__ = ["data_folder", "in_data_folder", "mode", "own_import_path"]
