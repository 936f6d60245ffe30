"""The `schedd` command, with benchmarks whose models are admitted however busy the machine is."""


def declared(workloads):
    """Each class also shares one worker, which spares an import of PyTorch for every model."""
    return {
        name: table | {"profile": {"run_ms": 0.1}, "group": table.get("class", "background")}
        if "model" in table
        else table
        for name, table in workloads.items()
    }


if __name__ == "__main__":  # each process that a benchmark spawns imports this module again
    from schedd.cli import main
    from schedd.trials.bench.session import Session

    start, reload = Session.daemon, Session.reload
    Session.daemon = lambda self, workloads, **options: start(self, declared(workloads), **options)
    Session.reload = lambda self, daemon, workloads, **keys: reload(
        self, daemon, declared(workloads), **keys
    )
    main()
