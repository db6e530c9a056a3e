"""The recipes' one reader for each kind of file. Every failure is an `InputError` that names its path.

Which files make up a dataset, and what they mean to a model, is left to each recipe.
"""
