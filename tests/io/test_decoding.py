"""Text encodings are detected, or produce a warning or an error that names `encoding`."""

import pytest

import gbdt_fast as gf

NUMERIC_ROWS = "".join(f"Paris,{row / 4}\n" for row in range(30_000))
"""More text than both the structure sample and chardet's default `max_bytes`."""

NON_WESTERN_CELLS = [
    ("東京都", "cp932"),
    ("Москва", "cp1251"),
    ("서울특별시", "cp949"),
    ("广州市", "gbk"),
]


def format_csv(cell):
    return f"city,x\n{cell},0\nParis,2\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("cell", ["Rome", "sí", "€116.80 x", "£5.50 x", "≥65", "Москва"])
def test_utf8_and_byte_order_marks_are_decoded_without_warning(read_content, cell, encoding):
    assert read_content(format_csv(cell).encode(encoding))["city"][0] == cell


@pytest.mark.parametrize(
    ("cell", "encoding"),
    [
        ("Köln", "cp1252"),
        ("café", "cp1252"),
        ("é", "cp1252"),
        ("Rome", "utf-16-le"),
        ("Köln", "utf-16-be"),
    ],
)
def test_guessed_encoding_emits_data_warning(read_content, cell, encoding):
    with pytest.warns(gf.DataWarning, match=f"decoded as {encoding}; set `encoding`"):
        assert read_content(format_csv(cell).encode(encoding))["city"][0] == cell


@pytest.mark.parametrize("name", ["Größe", "Ação", "niño", "µg/m³"])
def test_windows_1252_header_above_ascii_rows_is_decoded(read_content, name):
    with pytest.warns(gf.DataWarning, match="decoded as cp1252"):
        frame = read_content(f"city,{name}\n{NUMERIC_ROWS}".encode("cp1252"))
    assert frame.columns == ["city", name]


@pytest.mark.usefixtures("_block_size")
@pytest.mark.filterwarnings("ignore:.*decoded as cp1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_first_non_ascii_byte_at_end_of_large_file_is_decoded(read_content, encoding):
    frame = read_content(f"city,x\n{NUMERIC_ROWS}Köln,1\n".encode(encoding))
    assert frame.row(-1) == ("Köln", 1)


@pytest.mark.parametrize(("cell", "encoding"), NON_WESTERN_CELLS)
def test_explicit_encoding_decodes_other_code_pages(read_content, cell, encoding):
    assert read_content(format_csv(cell).encode(encoding), encoding=encoding)["city"][0] == cell


@pytest.mark.parametrize(("cell", "encoding"), NON_WESTERN_CELLS)
def test_other_code_pages_are_detected_with_a_warning(read_content, cell, encoding):
    with pytest.warns(gf.DataWarning, match="set `encoding`"):
        assert read_content(format_csv(cell).encode(encoding))["city"][0] == cell


def test_mixed_encodings_raise_input_error(read_content):
    content = f"city,x\nKöln,1\n{NUMERIC_ROWS}".encode() + "Köln,2\n".encode("cp1252")
    with pytest.raises(gf.InputError, match="cannot decode .* as utf-8 .*set `encoding`"):
        read_content(content)


@pytest.mark.parametrize("cell", ["a\0b", "\0a", "a\0\0\0\0", "é\0ü", "東\0京"])
@pytest.mark.parametrize("n_rows", [1, 500])
def test_nul_bytes_in_a_cell_are_read(read_content, cell, n_rows):
    frame = read_content(format_csv(cell) + "Rome,3\n" * n_rows)
    assert frame["city"].to_list() == [cell, "Paris", *["Rome"] * n_rows]
