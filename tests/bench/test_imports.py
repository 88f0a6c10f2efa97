import subprocess
import sys


def test_measuring_and_checking_need_nothing_of_the_command_line():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['halfwide.cli', 'typer', 'rich']))\n"
        "from halfwide.bench import demo, plot, search, suites\n"
        "from halfwide.testing import outcomes, survey"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
