"""Puts an edited config into force in this process."""

from llm_server.cluster.cluster import Cluster
from llm_server.config.live import SETTLE_SECONDS, LiveConfig
from llm_server.config.schema import Settings
from llm_server.logs import configure_logging


class ConfigFollower:
    def __init__(self, config: LiveConfig, cluster: Cluster) -> None:
        self._config = config
        self._cluster = cluster

    @property
    def settings(self) -> Settings:
        return self._config.settings

    def follow(self, settle: float = SETTLE_SECONDS) -> None:
        if self._config.refresh(settle):
            configure_logging(self._config.settings)
            self._cluster.configure(self._config.settings)
