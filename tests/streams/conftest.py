from tests.repository.conftest import folder as folder
