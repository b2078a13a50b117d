from helpers.simulated_datasets import write_class
from humscope.evaluation.audit.grouping import find_components
from humscope.training.datasets import read_dataset


def test_components_are_sorted_and_omit_isolated_nodes():
    assert find_components([(9, 4), (7, 2), (4, 3), (2, 7), (5, 5)]) == [[2, 7], [3, 4, 9], [5]]
    assert find_components([]) == []


def test_proposed_groups_separate_sessions_and_need_force_to_overwrite(tmp_path, run_cli):
    data_directory, table_path = tmp_path / "data", tmp_path / "data" / "groups.csv"
    spin_paths = write_class(data_directory, "healthy", count=12)
    for spin_path, wash_path in zip(spin_paths[6:], write_class(tmp_path, "other", "wash", count=6), strict=True):
        wash_path.replace(spin_path)
    assert run_cli("audit", data_directory, "--out", table_path)[0] == 0
    assert [clip.group for clip in read_dataset(data_directory)] == ["healthy/00"] * 6 + ["healthy/06"] * 6
    exit_code, _, errors = run_cli("audit", data_directory, "--out", table_path)
    assert exit_code == 2
    assert "--force" in errors
