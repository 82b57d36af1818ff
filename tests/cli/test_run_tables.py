"""Tables in and out. Workbooks that `run` writes are read back by calamine."""

import json
import zipfile
from datetime import date, datetime, time, timedelta

import pytest
import xlsxwriter
from aiohttp import web
from python_calamine import CalamineWorkbook

from aiosluice.cli.run import export, xlsx_input
from aiosluice.cli.run.answers import for_table
from aiosluice.cli.run.cell_formats import shown

XLSX = {"source": "in.xlsx", "output": "out.xlsx"}


def workbook(desk, **sheets):
    """A cell is a value, or a value and its number format."""
    with xlsxwriter.Workbook(desk.folder / "in.xlsx") as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                for column, cell in enumerate(row):
                    value, form = cell if isinstance(cell, tuple) else (cell, 0)
                    sheet.write(number, column, value, book.add_format({"num_format": form}))


def edit_sheet(desk, old, new):
    with zipfile.ZipFile(path := desk.folder / "in.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(old, new) if "sheet1" in name else data)


def sheet(desk):
    book = CalamineWorkbook.from_path(desk.folder / "out.xlsx")
    return book.get_sheet_by_index(0, load_merged_cells=False).to_python()


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (12.0, "General", "12"),
        (0.1 + 0.2, "General", "0.3"),
        (8001234567890.0, "General", "8001234567890"),
        (1e300, "General", "1e+300"),
        (0, "General", "0"),
        (True, "General", "TRUE"),
        (184, "00000", "00184"),
        (12345678, "000-00-0000", "012-34-5678"),
        (2.675, "0.00", "2.68"),
        (2.5, "0", "3"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.0#", ".5"),
        (0.256, "0.0%", "25.6%"),
        (-1234567.5, "#,##0.00", "-1,234,567.50"),
        (1234.5, r"#,##0.00\ [$€-410]", "1,234.50 €"),
        (-5, "#,##0_);[Red](#,##0)", "(5)"),
        (0, '_-* #,##0_-;-* #,##0_-;_-* "-"_-;_-@_-', "-"),
        (1500000, '0.0,,"M"', "1.5M"),
        (3, 'General" kg"', "3 kg"),
        (12345.678, "0.00E+00", "12345.678"),
        (7, "@", "7"),
        (datetime(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (datetime(2024, 3, 5), r"[$-F800]dddd\,\ mmmm\ dd\,\ yyyy", "2024-03-05"),
        (datetime(2024, 3, 5), "DD/MM/YYYY;@", "05/03/2024"),
        (date(2024, 3, 5), "d mmm yy", "5 Mar 24"),
        (datetime(2024, 3, 5, 14, 6, 59, 999000), "yyyy-mm-dd hh:mm:ss", "2024-03-05 14:07:00"),
        (time(0, 7), "h:mm AM/PM", "12:07 AM"),
        (time(0, 7, 3, 250000), "mm:ss.00", "07:03.25"),
        (timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
    ],
)
def test_a_cell_is_shown_as_its_format_says(value, form, text):
    assert shown(value, form) == text


def test_a_workbook_goes_in_as_seen_and_comes_out_with_its_types(desk):
    day = datetime(2024, 3, 5)
    rows = [["Reviews"], [], ["Zip", "Day", "Text"], [(184, "00000"), (day, 14), "a\r\nb\x01"], []]
    workbook(desk, Notes=[["Read me"]], Data=[*rows, ["007", None, 12.0, None, "aside"]])
    before = (desk.folder / "in.xlsx").read_bytes()
    desk.run("--prompt", "{zip}|{day}|{text}", **XLSX)
    assert desk.asked() == ["00184|2024-03-05|a\nb\x01", "007||12"]
    assert sheet(desk) == [
        ["Zip", "Day", "Text", "", "", "answer", "error"],
        [184, day.date(), "a\nb\x01", "", "", "00184|2024-03-05|A\nB\x01", ""],
        ["007", "", 12, "", "aside", "007||12", ""],
    ]
    assert (desk.folder / "in.xlsx").read_bytes() == before


def test_the_built_in_accounting_format_is_read_and_written_whole(desk):
    workbook(desk, Data=[["Text"], [(-1234.5, 44)]])
    desk.run(**XLSX)
    desk.run(source="out.xlsx", output="again.csv")
    assert desk.asked() == ["$(1,234.50)"] * 2


def test_the_sheet_is_chosen_only_if_there_is_no_doubt(desk):
    workbook(desk, One=[["text"], ["a"]], Two=[["text"], ["b"]], Three=[["x", "y"]])
    assert "'One', 'Two' have the columns" in desk.run(**XLSX, status=2)
    assert "may be 'One', 'Two', 'Three'" in desk.run("--sheet", "Four", **XLSX, status=2)
    assert "No column named 'text'" in desk.run("--sheet", "Three", **XLSX, status=2)
    desk.run("--sheet", "two", **XLSX)
    assert desk.asked() == ["b"]


def test_a_sheet_that_understates_its_size_is_read_whole(desk):
    workbook(desk, One=[["text"], ["a"], ["b"]])
    edit_sheet(desk, b'ref="A1:A3"', b'ref="A1:A2"')
    desk.run(**XLSX)
    assert desk.asked() == ["a", "b"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"<v>0</v></c></row></sheetData>", b"</c></row></sheetData>", "line 2: a formula has no"),
        (b"</sheetData>", b"<row>", "Cannot read"),
        (b'<row r="2"', b'<row r="99999999"', "more than 1,048,576 rows"),
        (b"</sheetData>", b" " * 2_000_000, "unpacks to 2 MB, and the limit is 1 MB"),
    ],
    ids=["formula", "damaged", "rows", "size"],
)
def test_a_bad_workbook_is_refused(desk, monkeypatch, old, new, message):
    monkeypatch.setattr(xlsx_input, "LARGEST_UNPACKED", 1_000_000)
    workbook(desk, One=[["n", "text"], [1, "=A2*2"]])
    edit_sheet(desk, old, new)
    assert message in desk.run(**XLSX, status=2)
    assert [path.name for path in desk.folder.iterdir()] == ["in.xlsx"]


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "whole .xlsx"), ("a.xls", "as .xlsx")])
def test_other_files_are_named_for_what_they_are(desk, name, message):
    desk.write(name, "text\na\n")
    assert message in desk.run(source=name, status=2)


def test_a_csv_keeps_its_rows_columns_and_separator(desk):
    desk.answer = lambda text: f'```json\n{{"text": "{text}😀", "p": 0.5, "tags": [1]}}\n```'
    bad = web.json_response({"message": "no"}, status=400)
    desk.reply = lambda body: bad if "bad" in str(body) else desk.chat(body)
    desk.write("in.csv", "Title;;\nid;Text;Answer\n01;è;x\n;;\n02;;y\n03;bad\n04;z;\n", "cp1252")
    desk.run("--encoding", "cp1252", "--skip-empty", "--limit", "2", output="out.csv", status=1)
    assert (desk.folder / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfid;Text")
    assert desk.table(separator=";") == [
        ["id", "Text", "Answer", "answer_2", "error", "answer.text", "p", "tags"],
        ["01", "è", "x", desk.answer("è"), "", "è😀", "0,5", "[1]"],
        ["02", "", "y", "", "", "", "", ""],
        ["03", "bad", "", "", 'refused: HTTP 400 {"message": "no"}', "", "", ""],
        ["04", "z", "", "", "not sent", "", "", ""],
    ]


@pytest.mark.parametrize(
    ("text", "encoding", "separator"),
    [("id\ttext\n1\ta, b\n", "utf-16", "\t"), ("text\na, b\n", "utf-8-sig", ";")],
)
def test_a_csv_is_in_the_form_that_the_inputs_excel_reads(desk, text, encoding, separator):
    desk.write("in.csv", text, encoding)
    desk.run("--encoding", encoding, output="out.csv")
    assert desk.table("out.csv", separator, encoding)[1][-3:] == ["a, b", "A, B", ""]


TEXTS = ["=1+1", "+A1", "-2+3", "@SUM(1)", "{=A1}", "<r>a</r>", "_x0041_", "http://a.test", "-1.5"]


def test_no_cell_of_a_csv_is_a_formula(desk):
    desk.answer = lambda text: json.dumps({"=f": text})
    desk.texts(*TEXTS)
    desk.run(output="out.csv")
    header, *rows = desk.table()
    expected = [f"'{text}" for text in TEXTS[:4]] + TEXTS[4:]
    assert (header[3], [r[0] for r in rows], [r[3] for r in rows]) == ("'=f", expected, expected)


def test_text_in_a_workbook_stays_text_and_a_cut_is_marked(desk):
    special = {"long": "😀" * 20_000, "half": "\ud83d", "big": '{"n": 12345678901234567890}'}
    desk.answer = lambda text: special.get(text, text)
    desk.texts(*TEXTS, *special)
    assert "1 cells are over Excel's 32,767 characters" in desk.run(output="out.xlsx")
    _, *rows, long, half, big = sheet(desk)
    assert [row[:2] for row in rows] == [[text, text] for text in TEXTS]
    assert long[1] == "😀" * 16_370 + " [cut: too long for a cell]"
    assert (half[1], big[3]) == ("\\ud83d", "12345678901234567890")
    assert desk.answers("out.xlsx.jsonl")["row-10"] == special["long"]


def test_a_table_that_is_lost_is_written_again_and_an_edited_one_is_kept(desk):
    desk.texts("abc")
    desk.run("--max-tokens", "2", output="out.csv")
    table = desk.table()
    assert table[1] == ["abc", "AB", "cut short: the answer reached max_tokens"]
    (desk.folder / "out.csv").unlink()
    desk.run("--max-tokens", "2", output="out.csv")
    desk.write("out.csv", "mine")
    assert "is now out.edited-1.csv" in desk.run("--max-tokens", "2", output="out.csv")
    assert (desk.table(), desk.table("out.edited-1.csv")) == (table, [["mine"]])
    assert desk.asked() == ["abc"]


def test_neither_the_input_nor_a_strangers_file_is_overwritten(desk):
    desk.texts("a")
    (desk.folder / "link.csv").hardlink_to(desk.folder / "in.csv")
    desk.write("theirs.csv", "theirs")
    assert "cannot be written" in desk.run(output="out.ods", status=2)
    assert "is the input" in desk.run(output="in.csv", status=2)
    assert "is the input" in desk.run(output="link.csv", status=2)
    assert "does not show it to be ours" in desk.run(output="theirs.csv", status=2)
    assert (desk.table("in.csv"), desk.table("theirs.csv")) == ([["text"], ["a"]], [["theirs"]])


def test_a_killed_run_leaves_a_readable_table(desk):
    desk.texts(*"ab")
    process = desk.start("--requests", "1", "--per", "3600", output="out.xlsx")
    desk.wait_until((desk.folder / "out.xlsx").exists)
    process.kill()
    assert [row[0] for row in sheet(desk)] == ["text", "a", "b"]


def test_the_table_is_kept_fresh_while_the_run_goes_on(desk, monkeypatch):
    monkeypatch.setattr(export, "REFRESH", 0.01)
    monkeypatch.setattr(export, "REFRESH_SHARE", 1)

    def answer(text):
        if text == "b":
            desk.wait_until(lambda: (desk.folder / "out.csv").exists() and desk.table()[1][1])
        return text

    desk.answer = answer
    desk.texts(*"ab")
    desk.run("--concurrency", "1", output="out.csv")
    assert desk.table()[1:] == [["a", "a", ""], ["b", "b", ""]]


def test_a_table_that_cannot_be_written_costs_no_answer(desk, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    desk.texts("a")
    with monkeypatch.context() as patch:
        patch.setattr(export, "write_csv", fail)
        assert "The answers are safe in out.csv.jsonl" in desk.run(output="out.csv", status=1)
    desk.run(output="out.csv")
    assert (desk.asked(), desk.table()[1]) == (["a"], ["a", "A", ""])


def test_more_rows_than_a_sheet_holds_are_refused_before_any_is_sent(desk, monkeypatch):
    monkeypatch.setattr(export, "MOST_ROWS", 2)
    desk.texts(*"ab")
    assert "Give an --output in .csv" in desk.run(output="out.xlsx", status=2)


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"content": [{"type": "thinking"}, {"type": "text", "text": "a"}]}, "a"),
        (
            {"candidates": [{"content": {"parts": [{"text": "x", "thought": 1}, {"text": "a"}]}}]},
            "a",
        ),
        ({"output": [{"type": "reasoning"}, {"type": "message", "content": [{"text": "a"}]}]}, "a"),
        ({"choices": [{"text": "a"}, {"text": "b"}]}, '[{"text": "a"}, {"text": "b"}]'),
        ({"data": [{"embedding": [0.5]}]}, "[0.5]"),
        ("plain", "plain"),
    ],
)
def test_each_vendors_answer_is_found(body, answer):
    assert for_table(body) == (answer, {})


def test_a_row_of_totals_stays_in_the_table_and_is_not_sent(desk):
    desk.write("in.csv", "id,n,text\n1,2,a\nTotal,2,\n")
    assert "Line 3 is a row of totals" in desk.run("--prompt", "{n} {text}", output="out.csv")
    assert (desk.asked(), desk.table()[2]) == (["2 a"], ["Total", "2", "", "", ""])


@pytest.mark.parametrize("text", ['Sure:\n```json\n{"a": "```b```"}\n```\nBye', '{"a": "```b```"}'])
def test_a_json_answer_has_columns_whatever_surrounds_its_fence(desk, text):
    desk.answer = lambda prompt: text
    desk.texts("q")
    desk.run(output="out.csv")
    assert desk.table() == [["text", "answer", "error", "a"], ["q", text, "", "```b```"]]


def test_an_answer_that_the_vendor_filtered_is_marked(desk):
    choice = {"message": {"content": ""}, "finish_reason": "content_filter"}
    desk.reply = lambda body: {"choices": [choice]}
    desk.texts("q")
    desk.run(output="out.csv")
    assert desk.table()[1] == ["q", "", "filtered: the answer ended with content_filter"]
