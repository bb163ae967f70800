import gbdt_fast as gf
from tests.tables import SINGLE_TREE_SETTINGS


def test_tree_rules_trees_frame_and_leaf_indices_describe_same_tree():
    table = {"size": [1, 1, 3, 3, 3, 3], "kind": list("ababab"), "y": [0, 0, 6, 12, 6, 12]}
    model = gf.train(table, "y", min_samples_leaf=1, **SINGLE_TREE_SETTINGS)
    assert model.tree_rules().splitlines() == [
        "if size <= 2:",
        "    -6  (2 rows)",
        "else:",
        "    if kind in {'a'}:",
        "        +0  (2 rows)",
        "    else:",
        "        +6  (2 rows)",
    ]
    frame = model.trees_frame()
    assert frame["feature"].to_list() == ["size", None, "kind", None, None]
    assert frame["count"].to_list() == [6, 2, 4, 2, 2]
    assert model.predict_leaves(table)[:, 0].tolist() == [1, 1, 3, 4, 3, 4]
