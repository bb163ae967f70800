"""Identify a file's format from its first bytes."""

import codecs
import enum
import re

from gbdt_fast.io.decoding import InputFile

_SIGNATURE_BYTES = 1 << 16
"""The size of the prefix that signatures are matched against."""


class FileFormat(enum.Enum):
    """A recognized format. Each value is the noun phrase used in error messages."""

    DELIMITED = "delimited text"
    PARQUET = "Parquet"
    FEATHER = "Feather"
    JSON_LINES = "JSON Lines"
    WORKBOOK = "a workbook"
    LIBSVM = "LibSVM"
    # The rest are unsupported. They are recognized so that they are not misread as CSV.
    JSON = "JSON other than JSON Lines"
    XML = "XML or HTML"
    ARFF = "ARFF"
    SQLITE = "an SQLite database"
    PDF = "a PDF document"
    HDF5 = "HDF5"
    NUMPY = "a NumPy array"
    PICKLE = "a pickle"
    ORC = "ORC"
    AVRO = "Avro"
    ARROW_STREAM = "an Arrow stream or Feather 1"
    STATA = "a Stata file"
    SPSS = "an SPSS file"
    SAS = "a SAS file"
    R_DATA = "R data"
    TAR = "a tar archive"


# The first match wins.
_SIGNATURES = {
    FileFormat.PARQUET: rb"PAR1",
    FileFormat.FEATHER: rb"ARROW1",
    FileFormat.JSON_LINES: rb'\s*\{ *"(?:[^\n]*\}\s*(?:\n\{|\Z)|[^\n]*\Z)',
    FileFormat.WORKBOOK: rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    FileFormat.LIBSVM: (
        rb"(?:(?:#.*|[-+.\deE]*\s*)\n)*+[-+.\deE]+(?:[ \t]+(?:qid|\d+):[-+.\w]+)++"
        rb"[ \t\r]*(?:#|\n|[ \d:]*\Z)"
    ),
    FileFormat.JSON: rb'\s*(?:\{\s*"|\[\s*[\[{]|\[\s*\n)',
    FileFormat.XML: rb"(?i)\s*<(?:\?xml|!doctype|html|table)[\s>]",
    FileFormat.ARFF: rb"(?i)(?:\s*%[^\n]*\n)*\s*@relation\s",
    FileFormat.SQLITE: rb"SQLite format 3",
    FileFormat.PDF: rb"%PDF-",
    FileFormat.HDF5: rb"\x89HDF",
    FileFormat.NUMPY: rb"\x93NUMPY",
    FileFormat.PICKLE: rb"\x80[\x02-\x05]",
    FileFormat.ORC: rb"ORC[\x00-\x08\n\x11]",
    FileFormat.AVRO: rb"Obj\x01",
    FileFormat.ARROW_STREAM: rb"\xff\xff\xff\xff|FEA1\0",
    FileFormat.STATA: rb"<stata_dta>",
    FileFormat.SPSS: rb"\$FL[23]@",
    FileFormat.SAS: rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}",
    FileFormat.R_DATA: rb"RD[XA][23]\n|X\n\0",
    FileFormat.TAR: rb"(?s).{257}ustar[\0 ]",
}


def detect_file_format(file: InputFile) -> FileFormat:
    """Return the format of the decompressed content, or `DELIMITED` if no signature matches."""
    head = file.read_bytes(_SIGNATURE_BYTES).removeprefix(codecs.BOM_UTF8)
    for file_format, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return file_format
    return FileFormat.DELIMITED
