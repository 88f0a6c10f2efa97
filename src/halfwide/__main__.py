from halfwide.cli.app import app

app(prog_name="halfwide")
