"""Other projects' source packages, fetched from the index that pip is set up with."""

import tarfile

import pypi_simple
import requests

from samestep.stacks.index import pip_sources


def unpack(name, version, folder):
    """Unpacks that release into `folder`, and returns its top folder."""
    sources, session = pip_sources(), requests.Session()
    session.verify = sources.certificates or True
    with pypi_simple.PyPISimple(sources.index or pypi_simple.PYPI_SIMPLE_ENDPOINT, session=session) as client:
        files = client.get_project_page(name, timeout=60).packages
        (file,) = (file for file in files if (file.version, file.package_type) == (version, "sdist"))
        client.download_package(file, folder / file.filename)
    with tarfile.open(folder / file.filename) as archive:
        archive.extractall(folder, filter="data")
    return folder / file.filename.removesuffix(".tar.gz")
