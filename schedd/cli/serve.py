from schedd.cli.common import ConfigPath, log_to_stderr, using_config


def serve(config_path: ConfigPath) -> None:
    """Run the daemon. SIGTERM or Ctrl-C answers the jobs it holds, then stops it."""
    from schedd.daemon import serve as daemon

    log_to_stderr()
    with using_config(config_path) as config:
        daemon.serve(config)
