from spatialcontext.visualization.tables import Table, format_number

TABLE = Table("scores", "", ["Class", "AP"], [["=a|b_c", format_number(-0.5)], ["007", "1e3"]])


def test_text_keeps_cells_verbatim():
    assert TABLE.to_text().splitlines() == ["Class   AP", "=a|b_c  -0.500", "007     1e3"]


def test_csv_escapes_formulas_but_not_numbers():
    assert TABLE.to_csv().splitlines()[1] == "'=a|b_c,-0.500"


def test_markdown_escapes_pipes():
    assert TABLE.to_markdown().splitlines()[2] == "| =a&#124;b_c | -0.500 |"


def test_split_columns_repeats_key_columns():
    table = Table("", "", ["a", "b", "c", "d"], [["1", "2", "x" * 20, "y" * 20]], key_column_count=2)
    assert [block.header for block in table.split_columns(40)] == [["a", "b", "c"], ["a", "b", "d"]]
    assert table.split_columns(80) == [table]
