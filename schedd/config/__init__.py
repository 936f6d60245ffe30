"""The operator's TOML file: what it may say (`schema`) and how it is read (`load`)."""

from schedd.config.endpoints import BrokerConfig
from schedd.config.load import load_config
from schedd.config.schema import Config, DeviceConfig, PartitionConfig
from schedd.config.workload import WorkloadConfig

__all__ = [
    "BrokerConfig",
    "Config",
    "DeviceConfig",
    "PartitionConfig",
    "WorkloadConfig",
    "load_config",
]
