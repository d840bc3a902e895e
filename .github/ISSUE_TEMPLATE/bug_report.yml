name: Bug report
description: A wrong result, a crash, an unclear error, or a program that jaxconv makes slower
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Include the whole error message, if there is one.
    validations:
      required: true
  - type: textarea
    id: code
    attributes:
      label: A short program that shows it
      description: >-
        For one layer, the output of `jaxconv.explain(x, w, ...)` is enough. For a model, add the
        table that `jaxconv.report(fn, *args)` prints.
      render: python
  - type: textarea
    id: info
    attributes:
      label: The output of `python -m jaxconv info`
      render: text
    validations:
      required: true
