"""Halves the time that Triton's interpreter takes, by sparing it work that changes no result."""

from dataclasses import replace


def speed_up():
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # It computes conditions for overflow on all arithmetic, but asserts them only in debug mode.
    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)

    # It patches the language again on every call from within a kernel, where the first call of each function will do.
    call, called = InterpretedFunction.__call__, set()

    def call_again(function, *arguments, **options):
        if function.fn in called:
            return function.rewrite()(*arguments, **options)
        called.add(function.fn)
        return call(function, *arguments, **options)

    InterpretedFunction.__call__ = call_again
