"""What an idle server costs, and how soon the server and the client commands start."""

import time

import psutil

from benchmarks.harness import SMALL, load_django, print_table, real_server, seconds

IDLE_SECONDS = 5 if SMALL else 30


def main() -> None:
    load_django(migrate=False)
    with real_server() as server:
        server.stop()
        ready = seconds(server.start)
        time.sleep(3)
        supervisor = psutil.Process(server.process.pid)
        family = [supervisor, *supervisor.children(recursive=True)]

        def cpu() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in family)

        before = cpu()
        time.sleep(IDLE_SECONDS)
        share = (cpu() - before) / IDLE_SECONDS
        # PSS counts a page that the forked processes share once.
        megabytes = sum(process.memory_full_info().pss for process in family) / 2**20
        client = seconds(lambda: server.run("import-dbt", "--help"), repeat=5)
    print_table(
        ("Footprint", "Measured", "Target"),
        [
            ("Idle CPU, of one core", f"{share:.1%}", "2%"),
            (f"Idle memory (PSS of {len(family)} processes)", f"{megabytes:.0f} MB", "400 MB"),
            ("From start to ready", f"{ready:.1f} s", "3 s"),
            ("A client command starts", f"{client:.2f} s", "0.2 s"),
        ],
    )


if __name__ == "__main__":
    main()
