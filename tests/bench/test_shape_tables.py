import pytest
import torch

from fusewire.bench.catalog import all_specs
from fusewire.bench.errors import UsageError
from fusewire.bench.files import shape_tables

CLEAN = "dim\tbatch_size\tseq_len\tnote\n2048\t1\t1024\t1.5\n96\t8\t7\t2.5\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", operator="poly_norm"):
        (tmp_path / "shapes.txt").write_bytes(text.encode(encoding))
        return shape_tables.read(tmp_path / "shapes.txt", all_specs()[operator], torch.float32)

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        ("Shapes, by size\n```\n" + CLEAN.replace("\n", "\n\t\t\n\n") + "```", "utf-8"),
        (CLEAN.upper().replace("_", " "), "utf-8"),
        (CLEAN.replace("\t", ", "), "utf-8"),
        (CLEAN.replace("\t", ";").replace(".", ","), "utf-8"),
        (CLEAN.replace("2048", "2,048").replace("1024", "1024.0"), "utf-8"),
        ("shape\n1x1024x2048\n8 × 7 × 96\n", "cp1252"),
        ('Runs\n{"Dim": 2048, "batch_size": 1, "seq_len": 1024, "x": 1}\n\n{"shape": [8, 7, 96]}\n', "utf-8"),
    ],
    ids=["mark", "UTF-16", "title and blanks", "case", "commas", "semicolons", "numbers", "shape", "JSON Lines"],
)
def test_as_people_save_it(read, text, encoding):
    assert [case.shape for case in read(text, encoding)] == [(1, 1024, 2048), (8, 7, 96)]


@pytest.mark.parametrize(
    "text",
    [
        "bs,seq_length,hidden_size\n2,16,64\n4,16,64\n",
        "case,batch_size,seq_len,dim\n#1,2,16,64\n# off,8,8,8\n#2,4,16,64\n",
        "#,batch_size,seq_len,dim\n1,2,16,64\n2,4,16,64\n",
        "# batch_size,seq_len,dim\n2,16,64\n#3,16,64\n4,16,64\n",
        "# dim,rows\nbatch_size,seq_len,dim\n2,16,64\n4,16,64\n",
        "case,batch_size,seq_len,dim\nsmall,2,16,64\nmax,4,16,64\nTotal:,6,32,128\nAverage,3,16,64\n",
        ",batch_size,seq_len,dim,\n,2,16,64,\n,4,16,64,\nTOTAL,6,32,128,\n",
        "batch_size;seq_len;dim\n2E+00;1,6E+01;6.40e1\n4;16;64\nSum;32;128\n",
        "batch_size,seq_len,dim,tokens_per_s,peak MiB,intermediate_size\n2,16,64,90,7,256\n4,16,64,80,9,256\n",
    ],
    ids=["names", "#1", "a column #", "# header", "# note", "totals", "nameless", "scientific", "measurements"],
)
def test_only_the_cases_are_read(read, text):
    assert [case.shape for case in read(text)] == [(2, 16, 64), (4, 16, 64)]


def test_timings_with_three_decimals_are_no_sizes(read):
    assert [case.shape for case in read("rows,dim,standard\n2,64,3.807\n")] == [(2, 64)]
    assert [case.shape for case in read('{"rows": 2, "dim": 64, "standard": 7.216}')] == [(2, 64)]


def test_an_mlps_other_width_is_not_guessed_beside_a_column_that_may_give_it(read):
    with pytest.raises(UsageError, match=r"the column 'ffn' holds whole numbers.* dim or features"):
        read("batch,seq,dim,ffn\n2,16,64,100\n", operator="gelu_mlp")


def test_an_mlp_is_four_times_as_wide_unless_told(read):
    cases = read(
        '{"batch_size": 64, "dim": 16}\n{"rows": 64, "dim": 16, "n": 40, "dtype": "half"}', operator="gelu_mlp"
    )
    assert [(case.shape, case.dtype) for case in cases] == [
        ((64, 16, 64), torch.float32),
        ((64, 16, 40), torch.float16),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "has no header"),
        ("shape\n", "has no rows"),
        (CLEAN.replace("96", "wide"), "line 3: sizes must be positive whole numbers, got 'wide'"),
        (CLEAN.replace("96", ""), "line 3: sizes must be"),
        (CLEAN.replace("96", "1.000"), "line 3: the size 1.000 could be 1 or 1000"),
        (CLEAN.replace("note", "width"), "line 1: the columns dim and width both"),
        ("dim,rows\n2,048,16\n", "line 2: it has 3 cells"),
        ("batch,T,dim\n2,16,64\n", "the column 'T' holds whole numbers"),
        ("batch,ctx,dim\n2,4k,64\n", "the column 'ctx'"),
        ("batch;ctx;dim\n2;4.096;64\n", "the column 'ctx'"),
        ("n,seq_len,dim\n2,16,64\n", "the column 'n'"),
        ("batch,heads,seq_len,dim\n2,8,16,64\n", "the column 'heads'"),
        ('{"rows": 2, "dim": 8}\n{"rows": 2, "positions": 4, "dim": 8}', "from line 2: the column 'positions'"),
        ("id,rows,dim\n1,2,64\n#2,4,64\n", "line 3: #2 may number this row or switch it off"),
        ("rows,dim\n2,1.02E+03\n", "line 2: the size 1.02E.03 may have been rounded"),
        ("rows,dim\n2,1.55E+01\n", "line 2: sizes must be"),
        ('{"dim": 8}', "line 1: it needs a column shape"),
        ('{"shape": "8x8"}\n{"shape": ', "line 2: the JSON is broken"),
    ],
)
def test_what_is_wrong_is_named(read, text, message):
    with pytest.raises(UsageError, match=rf"shapes\.txt.*{message}"):
        read(text)
