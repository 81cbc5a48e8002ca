"""The formats that clients speak. Each is a translation to and from the one chat request."""
