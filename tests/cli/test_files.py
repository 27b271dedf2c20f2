import gzip
import os
import stat
from pathlib import Path

SAMPLE = Path(__file__).parents[2] / "examples" / "travel-desk.jsonl"


def test_a_file_imported_twice_is_stored_once_and_in_order(cli_on_both):
    cli = cli_on_both
    assert [cli.rows("import", SAMPLE)[0]["added"] for _ in range(2)] == [12, 0]
    assert "Read 12 memories. New memories: 0;" in cli("import", SAMPLE).stdout
    assert cli("count").stdout == "12\n"
    ids = [row["id"] for row in cli.rows("recall --conversation lisbon --oldest-first")]
    assert ids == ["ana-1", "ana-2", "ana-3"]


def test_a_bad_row_is_reported_before_any_store_exists(cli):
    Path("bad.jsonl").write_text('{"content": "good"}\n{"content": "a", "at": "soon"}\n')
    assert "line 2: column 'at'" in cli("import bad.jsonl", status=1).stderr
    assert "No such file" in cli("import absent.csv", status=1).stderr
    assert os.listdir() == ["bad.jsonl"]


def test_a_dry_run_shows_the_reading_and_writes_nothing(cli):
    table = "Who;Body;When;Shop\nana;Café;03/04/2025;Porto\n".encode("cp1252")
    how = "--map content=Body --map user=Who --map at=When --dates day-first --encoding cp1252"
    shown = cli(f"import - --dry-run {how}", input=gzip.compress(table)).stdout
    for expected in ("separated by ';'", "Shop    metadata", "2025-04-03", "Café", "1 memory"):
        assert expected in shown
    (report,) = cli.rows(f"import - --dry-run {how}", input=table)
    assert report["first_rows"][0]["user"] == "ana"
    assert os.listdir() == []


def test_export_and_recall_print_what_import_reads(cli):
    def recalled(options):
        """A copy is in another log, so its memories have other places."""
        return [row | {"partition": 0, "offset": 0} for row in cli.rows(f"recall {options}")]

    cli("import", SAMPLE)
    for number, source in enumerate(["export", "export --format csv", "recall --all --json"]):
        cli(f"import - --path copy{number}", input=cli(f"{source} --user bo").stdout_bytes)
        assert recalled(f"--path copy{number}") == recalled("--user bo") != []


def test_an_exported_file_is_private_and_whole(cli):
    cli("import", SAMPLE)
    cli("export -o all.csv")
    assert Path("all.csv").read_bytes() == cli("export --format csv").stdout_bytes
    assert stat.S_IMODE(os.stat("all.csv").st_mode) == 0o600
    assert "cannot write" in cli("export -o absent/all.csv", status=1).stderr
    assert sorted(os.listdir()) == [".logmem", "all.csv"]


def test_an_import_with_a_local_embedder_leaves_nothing_to_embed(cli):
    Path("notes.jsonl").write_text('{"content": "Owns a dog"}\n{"content": "Likes tea"}\n')
    cli("import notes.jsonl --user ana --embedder local")
    assert cli.rows("status")[0]["unembedded"] == 0
    cli("remember later")
    assert "1 event" in cli("status").stdout
