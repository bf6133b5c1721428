"""NIfTI-1 and NIfTI-2 in single files. nibabel parses and builds the headers."""

from tilert.storage.format import Format
from tilert.storage.nifti.reading import read
from tilert.storage.nifti.writing import NiftiWriter, arrange

FORMAT = Format((".nii", ".nii.gz"), read, NiftiWriter, arrange)
