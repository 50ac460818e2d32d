"""The error that is the user's to fix."""


class ConfigError(Exception):
    """A cluster file, model or machine that cannot work. The message names the cause and a fix."""
