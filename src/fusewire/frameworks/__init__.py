"""The ways in for a job that has no line in which to call `patch`: `fusewire run`, and a plugin for axolotl."""
