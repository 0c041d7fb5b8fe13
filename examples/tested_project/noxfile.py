"""A session for each TransformerEngine release. TE_COMPAT says where to install te-compat from."""

import os

import nox

from te_compat import testing


@nox.session(venv_backend="uv|virtualenv")
@nox.parametrize("release", testing.RELEASES, ids=testing.RELEASES)
def te(session, release):
    session.install(".", "pytest", os.environ["TE_COMPAT"], *testing.requirements(release))
    session.run("pytest", "--te", release, "--te-require-packed", *session.posargs)
