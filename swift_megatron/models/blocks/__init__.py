"""The parts of a decoder layer, each described once. Only building one imports torch."""
