"""Tools with which a rule rewrites the code of a finding.

They work on the text, and touch only the tokens that must change. Whatever they cannot do safely
raises `editor.NoSafeRewrite`, and the finding stays for the user to mend.
"""
