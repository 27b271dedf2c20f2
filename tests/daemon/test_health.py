from types import SimpleNamespace

from logmem.daemon.health import STALLED_SECONDS, Health


def status(ends, *cursors, halted=None):
    projections = [SimpleNamespace(cursors=cursors[0], halted=None)]
    projections += [SimpleNamespace(cursors=each, halted=halted) for each in cursors[1:]]
    return SimpleNamespace(ends=ends, projections=projections)


def readiness(*observed, error=None):
    health = Health()
    for each in observed:
        health.observe(each, 0, error)
    return health.readiness()


def test_it_is_ready_only_when_caught_up():
    assert readiness() == (503, "starting\n")
    assert readiness(status((5, 5), (5, 4))) == (503, "catching up\n")
    assert readiness(status((5, 5), (5, 5))) == (200, "ready\n")
    assert readiness(status((5,), (5,)), status(None, (5,))) == (503, "the log is unreachable\n")
    assert "held up" in readiness(status((5,), (4,)), error="a newer format")[1]
    assert readiness(status((5,), (5,)), error="a worker holds the lock")[0] == 200


def test_steady_writes_leave_it_ready_while_it_keeps_pace():
    assert readiness(status((100,), (90,)), status((200,), (190,)))[0] == 200
    assert readiness(status((100,), (90,)), status((200,), (99,)))[0] == 503


def test_a_lagging_projection_makes_it_unready_and_a_halted_one_does_not():
    assert readiness(status((5,), (5,), (1,)))[0] == 503
    assert readiness(status((5,), (5,), (1,), halted="KeyError"))[0] == 200


def test_the_fold_rate_and_a_stall_go_by_the_clock():
    now = 0
    health = Health(lambda: now)
    health.observe(status((0,), (0,)), 100, None)
    now = 2
    health.observe(status((0,), (0,)), 700, None)
    assert (health.fold_rate, health.liveness()[0]) == (300, 200)
    now = STALLED_SECONDS + 1
    assert health.liveness()[0] == 503
    health.beat()
    assert health.liveness()[0] == 200
