"""Dividing the step among devices: by pmap or on a mesh, in a layout that fits their memory."""
