name: Bug report
description: A wrong result, a crash, or a slow call
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened
      description: What you expected, and what you got. Give the whole traceback if there is one.
    validations:
      required: true
  - type: textarea
    id: script
    attributes:
      label: A script that shows it
      description: >-
        Shapes and dtypes usually matter more than values. If you can, run it with `HALFWIDE_LOG=1`, which prints the
        kernel that each call takes, and add that output.
  - type: textarea
    id: check
    attributes:
      label: The report of `halfwide check`
      description: >-
        Run `halfwide check` on the same machine, and paste or attach the `halfwide-check.md` that it writes, even if it
        passes. It names your card and versions. A first run takes minutes. If it can't run, give the output of
        `halfwide doctor`, or the error.
    validations:
      required: true
