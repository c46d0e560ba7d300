"""The second half of a round: a job that loses a host, and starts again on other hosts, until it gets to its end."""

import collections
import json

from support import free_port
from trial import host, job, processes
from trial.moments import Moment
from trial.processes import Process


def train(round, site, folder, expected, counts):
    """`expected` has the uninterrupted run's rows and state, for each step."""
    rng = round.rng("training")
    (folder / "checkpoints").mkdir()
    delivered = collections.defaultdict(set)  # By step, the rows.
    hosts = None
    for number in range(round.kills + 1):
        workers = rng.choice(round.processes)
        hosts = rng.choice([count for count in ([1, 2] if workers else [1, 2, 3]) if count != hosts])
        attempt = host.Attempt(
            number=number,
            hosts=hosts,
            processes=workers,
            threads=rng.randint(1, 4),
            checkpoints=str(folder / "checkpoints"),
            coordinator=f"127.0.0.1:{free_port()}",
            barrier=processes.CONTEXT.Barrier(hosts),
        )
        moments = _moments(round, rng, hosts, len(expected)) if number < round.kills else {}
        group, killed = _run(round, site, folder, attempt, moments, counts)
        for process in group:
            _compare(process.reports(), expected, delivered, counts)
        if not killed:
            break
    for step, facts in enumerate(expected):
        assert delivered[step] == facts["rows"].keys(), f"Step {step} has had only the rows {delivered[step]}."


def _moments(round, rng, hosts, steps):
    """The host that is to die, and when."""
    stretch = steps // (round.kills + 1) + host.SAVE_EVERY
    at_the_latest = Moment("loading", stretch + 1, 0)  # The other work may be left to workers, or not be needed.
    works = ["loading", "reading", "saving", *["caching"] * bool(round.cache_bytes)]
    work = rng.choice(works + ["evicting", "publishing"] * (round.outputs == "cache folder"))
    if work == "saving":
        return {0: [at_the_latest, Moment.draw(rng, work, 2 * stretch // host.SAVE_EVERY)]}
    return {rng.randrange(hosts): [at_the_latest, Moment.draw(rng, work, stretch)]}


def _run(round, site, folder, attempt, moments, counts):
    """Gives the hosts, and whether one was killed. The others are then stopped, as by a scheduler, and not counted."""
    with processes.group() as group:
        for index in range(attempt.hosts):
            name = f"attempt-{attempt.number}-host-{index}"
            group.append(Process(folder, name, moments.get(index, []), host.train, round, site, attempt, index))
        running = set(group)
        while running:
            running.remove(ended := processes.first_to_end(running))
            if round.distributed and not ended.killed_at() and any(other.killed_at() for other in running):
                continue  # It has noticed the loss before we have.
            if ended.count_kill("hosts", counts):
                return group, True
    return group, False


def _with_old_name(state):
    """A renamed source's state differs only by the name, and by a note of the first one."""
    return json.loads(json.dumps(state).replace(', "first_name": "0"', "").replace(f'"{job.NEW_NAME}"', '"0"'))


def _compare(reports, expected, delivered, counts):
    """Every batch counts, even one that a kill has made void."""
    for facts in reports:
        if "worker_killed" in facts:
            counts["kills"]["loader workers"] += 1
        counts["compared"]["indexes evicted"] += len(facts.get("evicted", ()))
        if facts.get("resumed_at"):
            counts["compared"]["restores"] += 1
        if (step := facts.get("step")) is None:
            continue
        assert step < len(expected), f"There is a step {step}, which the uninterrupted run lacks."
        for row, fields in facts["rows"].items():
            wanted = expected[step]["rows"][row]
            assert fields == wanted, f"Step {step}, row {row} differs from the uninterrupted run:\n{fields}\n{wanted}"
        state = expected[step]["state"]
        assert _with_old_name(facts["state"]) == state, (
            f"The state after step {step} differs:\n{facts['state']}\n{state}"
        )
        delivered[step] |= facts["rows"].keys()
        counts["compared"]["hosts' batches"] += 1
