import subprocess
import sys


def test_measuring_and_checking_need_nothing_of_the_command_line():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['halfwide.cli', 'typer', 'rich']))\n"
        "from halfwide.bench import demo, plot, suites\n"
        "from halfwide.bench.gemm import search\n"
        "from halfwide.testing import outcomes, survey"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
