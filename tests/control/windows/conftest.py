import socket

import pytest

from proftail.config.converters import Address
from tests.control.windows.fakes import JobSandbox


@pytest.fixture
def sandbox(tmp_path):
    return JobSandbox(tmp_path)


@pytest.fixture
def closed_port():
    """A loopback port that is bound but not listening, so that no other process can listen there."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield Address(*bound.getsockname())
