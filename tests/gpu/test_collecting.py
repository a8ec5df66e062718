import subprocess
import sys
from pathlib import Path

import pytest

OPTIONAL = (
    "bitsandbytes deepspeed lxml mammoth mdit_py_plugins pypdfium2 sentencex gguf sentencepiece inspect_ai "
    "airportsdata babel build ephem geonamescache hypothesis openai periodictable playwright docx reportlab xlwt PIL"
)
COLLECT = """
import sys, pytest
sys.modules.update(dict.fromkeys(sys.argv[1:]))
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-q", "--disable-plugin-autoload"]))
"""


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_optional_packages():
    command = [sys.executable, "-c", COLLECT, *OPTIONAL.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "test_cuda.py::" in done.stdout, done.stdout[-3000:]
