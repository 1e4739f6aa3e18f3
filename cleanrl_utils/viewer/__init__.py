"""A MuJoCo policy in 3D, as a web page or a notebook."""
