def test_a_task_from_adding_to_deleting(cli_on_both):
    cli = cli_on_both
    cli("task add later --id a")
    cli("task add", '{"fix": "login"}', "--id", "b", "--priority", 2)
    [claimed] = cli.rows("task claim --worker w1")
    assert (claimed["input"], claimed["attempts"]) == ({"fix": "login"}, 1)
    assert "attempt 1" in cli("task complete b done", status=1).stderr
    cli("task renew b --attempt 1 --lease 1h")
    cli("task release b --attempt 1 --delay 1h")
    assert cli.rows("task claim")[0]["id"] == "a"
    assert "no open task" in cli("task claim --wait 0.05", status=1).stderr
    cli("task fail a broken --attempt 1")
    assert "later" in cli("task list --status failed").stdout
    cli("task reopen a")
    cli("task claim")
    cli("task complete a 7 --attempt 1", status=1)
    cli("task complete a 7 --attempt 2")
    assert cli.rows("task get a")[0]["output"] == 7
    cli("task delete a")
    assert [row["id"] for row in cli.rows("task list")] == ["b"]
    cli("task get a", status=1)
