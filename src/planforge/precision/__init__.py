"""Converting a graph to a precision, and finding the layers that need a higher one.

To *lift* a node is to run it in a higher precision than its variant asks for.
"""
