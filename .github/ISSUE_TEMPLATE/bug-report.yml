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
    id: report
    attributes:
      label: The file from `halfwide report`
      description: >-
        Run `halfwide report` on the same machine, and attach the `halfwide-report.json` that it writes, even if it
        passes, crashes or is interrupted. It names your card and versions, and leaves out user names, paths and host
        names. If it can't run, give the output of `halfwide doctor`, or the error.
    validations:
      required: true
