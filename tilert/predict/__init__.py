"""A file through a model to a file: axes, scaling, and the steps after the model.

`inputs` opens the files and chooses their preprocessing. `pipeline` wraps the model in that and in
the postprocessing, and `predictor` gives the Session that runs it. Nothing here prints: notes are
returned, and warnings go through the module `warnings`.
"""
