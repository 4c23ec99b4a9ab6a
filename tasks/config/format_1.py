"""The defaults under which format 1 read its settings."""

from shardmill.tasks.config.row_settings import RowSettings


def parse_special_tokens_by_default[SettingsType: RowSettings](settings: SettingsType) -> SettingsType:
    """Apply format 1's default: a special token's string in a text is encoded as that token.

    Args:
        settings: The settings of a run on a dataset that format 1 tokenised.

    Returns:
        A copy with `parse_special_tokens` enabled, or `settings` if any entry sets it explicitly.
    """
    if all(entry.parse_special_tokens is None for entry in settings.tokenize):
        return settings.with_special_token_parsing(True)
    return settings
