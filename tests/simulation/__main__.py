"""Run the real engine over a simulated log and clock, and check every call against a model."""

import argparse
import sys
import traceback
from collections import Counter
from multiprocessing import Pool

from tests.simulation.world import simulate


def outcome(seed):
    try:
        return simulate(seed).counts, None
    except Exception:
        return Counter(), traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many (default: 10000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    asked = parser.parse_args()
    seeds, totals, failed = range(asked.first, asked.first + asked.seeds), Counter(), []
    # A process slows as it gets through seeds, so each is replaced after a hundred.
    with Pool(asked.processes, maxtasksperchild=20) as pool:
        for seed, (counts, failure) in zip(
            seeds, pool.imap(outcome, seeds, chunksize=5), strict=True
        ):
            totals += counts
            if failure:
                failed.append(seed)
                print(
                    f"Seed {seed} failed; repeat it with --first {seed} --seeds 1\n{failure}",
                    flush=True,
                )
    for name, count in sorted(totals.items()):
        print(f"{count:>12,}  {name}")
    print(f"{len(seeds):,} seeds, {len(failed)} failed {failed or ''}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
