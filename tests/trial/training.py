"""The second half of a round: a job that loses a host, and starts again on other hosts, until it gets to its end."""

import collections

from support import free_port
from trial import host, processes
from trial.moments import Moment
from trial.processes import Process


def train(round, site, folder, expected, count_kill, counts):
    """`expected` has the uninterrupted run's rows and state, for each step."""
    rng = round.rng("training")
    (folder / "checkpoints").mkdir()
    delivered = collections.defaultdict(set)  # By step, the rows.
    hosts = None
    for number in range(round.host_kills + 1):
        workers = rng.choice(round.processes)
        counts_of_hosts = [1, 2] if workers else [1, 2, 3] if round.distributed else [1, 2, 3, 4]
        hosts = rng.choice([count for count in counts_of_hosts if count != hosts])
        address = f"127.0.0.1:{free_port()}"
        barrier = processes.CONTEXT.Barrier(hosts)
        attempt = host.Attempt(number, hosts, workers, rng.randint(1, 4), str(folder / "checkpoints"), address, barrier)
        moments = _moments(round, rng, hosts, len(expected)) if number < round.host_kills else {}
        group = _run(round, site, folder, attempt, moments)
        victim = next((process for process in group if process.killed_at()), None)
        for process in group:
            # The other hosts are stopped, as by a scheduler. Under `jax.distributed` they may fail first.
            if not victim or not (round.distributed or process.status == -9):
                process.check_success()
            _compare(process.reports(), expected, delivered, count_kill, counts)
        if not victim:
            break
        saving = "checkpoint" in victim.killed_at().rpartition("jaxshard/")[2]
        count_kill("hosts while saving" if saving else "hosts while loading", victim.killed_at())
    for step, facts in enumerate(expected):
        assert delivered[step] == facts["rows"].keys(), f"Step {step} has had only the rows {delivered[step]}."


def _moments(round, rng, hosts, steps):
    """The host that is to die, and when."""
    stretch = max(steps // round.host_kills, host.SAVE_EVERY)
    work = rng.choice(["loading", "loading", "saving", *["caching"] * bool(round.cache_bytes)])
    if work == "saving":
        return {0: Moment.draw(rng, work, 2 * stretch // host.SAVE_EVERY)}
    return {rng.randrange(hosts): Moment.draw(rng, work, stretch + host.SAVE_EVERY)}


def _run(round, site, folder, attempt, moments):
    """Runs the hosts until one fails or all have finished."""
    with processes.group() as group:
        for index in range(attempt.hosts):
            name = f"attempt-{attempt.number}-host-{index}"
            group.append(Process(folder, name, moments.get(index), host.train, round, site, attempt, index))
        running = set(group)
        while running and (ended := processes.first_to_end(running)).status == 0:
            running.remove(ended)
        if running and not any(process.killed_at() for process in group):
            ended.check_success()
    return group


def _compare(reports, expected, delivered, count_kill, counts):
    """Every batch counts, even one that a kill has made void."""
    for facts in reports:
        if "worker_killed" in facts:
            count_kill("loader workers", None)
        if facts.get("resumed_at"):
            counts["compared"]["restores"] += 1
        if (step := facts.get("step")) is None:
            continue
        assert step < len(expected), f"There is a step {step}, which the uninterrupted run lacks."
        for row, fields in facts["rows"].items():
            wanted = expected[step]["rows"][row]
            assert fields == wanted, f"Step {step}, row {row} differs from the uninterrupted run:\n{fields}\n{wanted}"
        state = expected[step]["state"]
        assert facts["state"] == state, f"The state after step {step} differs:\n{facts['state']}\n{state}"
        delivered[step] |= facts["rows"].keys()
        counts["compared"]["hosts' batches"] += 1
