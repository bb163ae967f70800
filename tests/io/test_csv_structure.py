"""Detection of the delimiter, quoting and header loses no data rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gbdt_fast as gf

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")


def join_lines(*rows):
    return "\n".join(rows) + "\n"


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize(
    "irregular_cells",
    [{20: '"Big sale', 150: 'tv 32"'}, {20: '"Big sale', 21: 'tv 32"'}, {190: '"open'}],
)
def test_unmatched_quotes_do_not_merge_rows(read_content, delimiter, irregular_cells):
    rows = [(row, irregular_cells.get(row, "plain words"), row % 3) for row in range(200)]
    with pytest.warns(gf.DataWarning, match="unmatched quote"):
        frame = read_content(
            join_lines(*(delimiter.join(map(str, row)) for row in [("n", "text", "y"), *rows]))
        )
    assert frame.rows() == rows


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize(
    ("raw_cell", "expected"),
    [
        (r'"pipe 5\" wide"', 'pipe 5" wide'),
        (r'"pipe, 5\""', 'pipe, 5"'),
        (r'"say \"a, b\" now"', 'say "a, b" now'),
        (r'"C:\new\"', "C:\\new\\"),
        ('"a"b"', '"a"b"'),
        ('"Big" sale', '"Big" sale'),
        ('5" nail', '5" nail'),
        ('"one, two\nthree, four"', "one, two\nthree, four"),
    ],
)
def test_nonstandard_quoting_in_every_tenth_row_is_parsed(read_content, raw_cell, expected):
    frame = read_content(
        join_lines("n,text,y", *(f"{row},{'a' if row % 10 else raw_cell},1" for row in range(400)))
    )
    assert frame.rows() == [(row, "a" if row % 10 else expected, 1) for row in range(400)]


def test_row_like_multiline_cell_emits_data_warning(read_content):
    with pytest.warns(gf.DataWarning, match="row-like multiline"):
        assert read_content(join_lines("a,b", 'x,"one', 'two,three"', "y,z")).height == 2


@pytest.mark.parametrize("first_row", ["NA,NA,NA", "0,1,2", "1.5,,", ",,", "unknown,2,3"])
def test_first_row_of_headerless_file_gets_a_prediction(write_file, first_row, rng):
    X = rng.normal(size=(50, 3)).round(2)
    model = gf.train(X, X[:, 0], n_estimators=2)
    predictions = model.predict(
        write_file(join_lines(first_row, *(",".join(map(str, row)) for row in X)))
    )
    assert_array_equal(predictions[1:], model.predict(X))


def test_first_row_with_known_category_is_not_skipped_as_units(write_file):
    table = {"age": np.arange(60), "income": np.arange(60) * 2.5, "town": ["A", "B"] * 30}
    model = gf.train(table, np.arange(60) / 7, n_estimators=2)
    rows = ["name,age,income,town", "Ann,unknown,,A", *(f"Bo,{age},2.5,B" for age in range(9))]
    assert len(model.predict(write_file(join_lines(*rows)))) == 10


def test_mostly_empty_rows_get_predictions(write_file):
    model = gf.train({"x": np.arange(60.0)}, np.arange(60) / 7, n_estimators=2)
    path = write_file(join_lines("id,x,b,c", "1,2,3,4", "C536,,,", "2,3,4,5", "3,4,5,6"))
    assert len(model.predict(path)) == 4
    expected = model.predict({"x": [None, 50, None, None, 7, None]})
    assert_array_equal(
        model.predict(write_file(join_lines("x", "", "50", '""', "", "7", ""))), expected
    )


def test_first_row_with_repeated_value_is_not_a_header(read_content):
    rows = [f"{'spam' if row % 3 else 'ham'}\tmessage {row}" for row in range(200)]
    assert read_content(join_lines(*rows)).height == 200


@pytest.mark.parametrize(
    "content",
    [
        join_lines("name   size  kind", "  Ann   1.5  a", "  Bob  12.5  b"),
        join_lines("name size kind", "Ann 1.5 a", "Bob 12.5 b"),
        join_lines(
            "# made by a, b and c",
            "# on day 1, at 2, by me",
            "name,size,kind",
            "Ann,1.5,a",
            "Bob,12.5,b",
        ),
        "name,size,kind\rAnn,1.5,a\rBob,12.5,b\r\n",
        join_lines("'name','size','kind'", "'Ann',1.5,'a'", "'Bob',12.5,'b'"),
        join_lines('"name" "size" "kind"', '"1" "Ann" 1.5 "a"', '"2" "Bob" 12.5 "b"'),
        join_lines('"name"\t"size"\t"kind"', '"r1"\t"Ann"\t1.5\t"a"', '"r2"\t"Bob"\t12.5\t"b"'),
    ],
)
def test_dialect_is_detected(read_content, content):
    expected = {"name": ["Ann", "Bob"], "size": [1.5, 12.5], "kind": ["a", "b"]}
    assert read_content(content)[:, -3:].to_dict(as_series=False) == expected


@pytest.mark.parametrize(
    ("content", "expected_last_row"),
    [
        (join_lines("id,genres", *(f"{row},A|B|C" for row in range(30))), (29, "A|B|C")),
        (join_lines("name|tags", *["a|x,2,3"] * 30), ("a", "x,2,3")),
        (join_lines(*["1,5;2,5"] * 30), (1.5, 2.5)),
        (join_lines("a,b", *["1,25"] * 30), (1, 25)),
        (join_lines("Report", "a,b", *["1,25"] * 30), (1, 25)),
        (join_lines("x y", "5 100", "6 200"), (6, 200)),
        (join_lines("# made by me", "# x y z", "5 1", "6 2"), (6, 2)),
        (join_lines("price", *["1,5", "2,25"] * 9), (2.25,)),
        (join_lines("full name", "Ann Lee", "Bo Ray"), ("Bo Ray",)),
        (join_lines("weight", "5 kg", "7 kg"), (7,)),
    ],
)
def test_punctuation_inside_cells_is_not_detected_as_delimiter(
    read_content, content, expected_last_row
):
    assert read_content(content).row(-1) == expected_last_row


def test_short_row_in_whitespace_aligned_file_raises_input_error(read_content):
    with pytest.raises(gf.InputError, match="line 32: 2 cells where the table has 3"):
        read_content(join_lines("a   b   c", *["1  22   3"] * 30, "1       3"))


@pytest.mark.parametrize("n_columns", [2, 3, 8])
@pytest.mark.parametrize("gap", [" ", "   "])
@pytest.mark.parametrize("has_header", [False, True])
def test_spaces_and_a_tab_separate_every_column(read_content, n_columns, gap, has_header, rng):
    rows = [(*row, f"car {'abc'[row[0] % 3]}") for row in rng.integers(99, size=(40, n_columns))]
    lines = [f'{gap.join(map(str, row[:-1]))}\t"{row[-1]}"' for row in rows]
    header = [gap.join("abcdefgh"[:n_columns]) + "\tname"] * has_header
    assert read_content(join_lines(*header, *lines)).rows() == rows


def test_spaces_and_a_tab_before_unquoted_text_raise_input_error(read_content):
    content = join_lines(*(f"{row}   8   307.5\tford{' torino' * (row % 3)}" for row in range(30)))
    with pytest.raises(gf.InputError, match="set `delimiter`"):
        read_content(content)
    assert read_content(content, delimiter="\t", header=False).shape == (30, 2)
