from schedd.cli.common import ConfigPath, log_to_stderr, using_config


def serve(config_path: ConfigPath) -> None:
    """Run the daemon. SIGHUP reloads the config. SIGTERM answers open jobs, then stops it."""
    from schedd.config import load_config
    from schedd.daemon import serve as daemon

    log_to_stderr()
    with using_config(config_path) as config:
        daemon.serve(config, lambda: load_config(config_path))
