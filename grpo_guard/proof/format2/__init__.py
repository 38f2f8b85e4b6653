"""What a pack of format 2 says, as a function of its records and terms alone.

It makes the claims of format 1 by that format's frozen code. It also tells of lost records, of a parent run and of a
person's commands, and holds only the text that its claims and audits need.
"""
