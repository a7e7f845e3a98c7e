"""What all parts of fanwall share, and the policy language."""
