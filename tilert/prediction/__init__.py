"""A file through a model to a file: axes, scaling, patches, and the steps after the model.

`inputs` opens the sources and chooses their preprocessing. `pipeline` wraps the model in that and
in the postprocessing, `predictor` gives the Session that runs it, and `function` is
`tilert.predict`. Nothing here prints: notes are returned, and warnings go through the module
`warnings`.
"""
