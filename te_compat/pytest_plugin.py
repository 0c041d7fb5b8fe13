"""An opt-in pytest plugin: ``pytest -p te_compat.pytest_plugin [--te-fail-on-unfused]``.

It lists TransformerEngine's warnings at the line of yours that led to them. It sees each one as it
is issued, so the category and the warning filters make no difference, and it changes neither.

The options ``--te`` and ``--te-require-packed`` come with it too. pytest finds those by itself
wherever te_compat is installed.
"""

__all__: list[str] = []

pytest_plugins = ["te_compat._src.testing.pytest_options", "te_compat._src.testing.pytest_warnings"]
