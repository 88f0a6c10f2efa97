name: Card report
description: Results from your GPU, above all from a Radeon or an Instinct
body:
  - type: textarea
    id: report
    attributes:
      label: The file from `halfwide report`
      description: >-
        Run `halfwide report` while the card is otherwise idle, and attach the `halfwide-report.json` that it writes,
        whether or not it passes. It holds the results of `check`, `tune` and a short `bench`, and a tuning table that
        we may ship for your card. It leaves out user names, paths and host names.
    validations:
      required: true
  - type: textarea
    id: notes
    attributes:
      label: Anything that the file can't show
      description: Such as a hang, a driver reset, a power limit, or where your torch and Triton came from.
