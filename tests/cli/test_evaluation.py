import json
from pathlib import Path

import pytest

import logmem
from logmem.evaluation import datasets, measuring
from tests.agents.models import decisions, shown_in, stand_in_server

LINES = ["I love jazz", "I have gone off jazz", "I own a kayak", "I sold the kayak"]
MEMORIES = [
    {"id": f"m{n}", "user": "ana", "at": f"2025-01-0{n + 1}T00:00:00", "content": content}
    for n, content in enumerate({"role": "user", "content": line} for line in LINES)
]
QUESTIONS = [
    {"question": "Do I like jazz?", "evidence": [["m1", "x"]], "stale": ["m0"], "category": "a"},
    {"question": "Do I like jazz?", "evidence": ["m1", "m2"], "category": 2},
    {"question": "kayak", "evidence": ["m3"], "stale": ["m2"], "until": "2025-01-04T00:00:00Z"},
    {"question": "Unlabelled", "evidence": []},
]


def write(folder, memories=MEMORIES, questions=QUESTIONS):
    Path(folder).mkdir()
    questions = [question | {"user": "ana"} for question in questions]
    for name, rows in (("memories", memories), ("questions", questions)):
        Path(folder, f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n\n")


def test_groups_stale_and_until_are_scored_by_category(cli):
    write("set")
    found = {row["category"]: row for row in cli.rows("eval set")}
    assert [(name, row["questions"]) for name, row in found.items()] == [
        ("all", 3),
        ("2", 1),
        ("a", 1),
    ]
    assert [found[name]["recall@10"] for name in found] == [0.5, 0.5, 1]
    assert [found["a"][measure] for measure in ("top", "right_first", "only_stale")] == [1, 1, 0]
    # The sale came after `until`, so neither the results nor the prompt had it.
    assert (found["all"]["right_first"], found["all"]["only_stale"]) == (0.5, 0.5)
    assert "only_stale" not in found["2"]
    assert "set: 4 memories" in cli("eval set").stdout and not list(Path().glob("*/log"))


def test_a_set_that_cannot_be_used_is_refused_with_the_reason(cli):
    write("unlabelled", questions=QUESTIONS[-1:])
    write("broken", memories=[*MEMORIES, {"content": "no id"}])
    write("timeless", memories=[{"id": "m", "content": "x"}])
    for folder, reason in [
        ("absent", "cannot read"),
        ("unlabelled", "has evidence"),
        ("broken", "memories.jsonl, line 5"),
        ("timeless", 'an "at"'),
    ]:
        assert reason in cli("eval", folder, status=1).stderr


async def test_a_fact_that_is_drawn_from_a_message_stands_for_it(tmp_path):
    write(tmp_path / "set", questions=[{"question": "Any boats?", "evidence": ["m3"]}])

    async def consolidate(scope):
        await scope.remember("Has no boats", key="boat", sources=["m3"])

    for prepare, expected in ((None, 0), (consolidate, 1)):
        async with logmem.open() as mem:
            answers = await measuring.play(mem, datasets.read(tmp_path / "set"), prepare)
        assert measuring.figures(answers)["all"]["top"] == expected


def labelled_model(*, ends_facts):
    """Knows the sample's labels. Without `ends_facts`, it gives every statement a new key."""
    sample = datasets.read(datasets.SAMPLE)
    ids = {memory.content["content"]: memory.id for memory in sample.memories}

    def model(prompt):
        rows = []
        for message in shown_in(prompt)["messages"]:
            id = ids[message["text"]]
            for number, question in enumerate(sample.questions):
                is_old = id in question.stale and question.category != "misleading"
                if id in question.evidence or (is_old and id != "n-play"):
                    key = f"subject {number}" if ends_facts else id
                    rows.append(("supersede", key, message["text"], [message["number"]]))
        return decisions(*rows)

    return model


careful, careless = labelled_model(ends_facts=True), labelled_model(ends_facts=False)


@pytest.mark.parametrize(("name", "is_good"), [("careful", True), ("careless", False)])
def test_the_sample_tells_a_good_model_from_a_poor_one(cli, name, is_good):
    words = f"eval --model-function tests.cli.test_evaluation:{name}"
    before, after = (row for row in cli.rows(words) if row["category"] == "all")
    assert "has_fact" not in before
    assert (after["has_fact"], after["stale_fact"] == 0) == (1, is_good)
    assert (after["calls"], after["good_enough"]) == (3, is_good)
    assert ("is good enough" in cli(words).stdout) == is_good


def test_a_model_that_cannot_be_asked_gets_no_verdict(cli):
    with stand_in_server([401] * 9) as (url, _):
        failed = cli(f"eval --model m --model-url {url}", status=1)
    assert "the model gave no answer" in failed.stderr and "good enough" not in failed.stdout
