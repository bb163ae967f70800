import json

from numpy.testing import assert_array_equal

import gbdt_fast as gf
from tests.tables import make_customers


def encode_row(document, row):
    """Compute the features of one row from the JSON document alone."""
    features = [
        column["levels"].index(row[column["name"]]) if column["levels"] else row[column["name"]]
        for column in document["columns"]
    ]
    derived_features = [
        entry["table"][features[entry["sources"][0]] + 1] for entry in document["derived"]
    ]
    return features + derived_features


def predict_tree(nodes, features):
    node = nodes[0]
    while "left" in node:
        value = features[node["feature"]]
        if value is None:
            goes_right = node["missing_right"]
        else:
            goes_right = sum(value > threshold for threshold in node["cuts"]) % 2
        node = nodes[node["left"] + goes_right]
    return node["value"]


def predict_row(document, row):
    features = encode_row(document, row)
    raw_score = document["base"][0]
    for tree in document["trees"]:
        raw_score += predict_tree(tree["nodes"], features)
    return raw_score


def test_json_document_reproduces_predictions(tmp_path):
    table = make_customers().drop("status", "joined")
    model = gf.train(table, "spend", n_estimators=5)
    model.to_json(tmp_path / "model.json")
    document = json.loads((tmp_path / "model.json").read_text())
    predictions = [predict_row(document, row) for row in table.iter_rows(named=True)]
    assert_array_equal(predictions, model.predict(table))
