"""Builds the oracle's class path on first use, and runs one JVM inside the test process."""

import array
import faulthandler
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import threading
from pathlib import Path

import jpype
import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = CHECKOUT / ".cache"
PROJECT = CHECKOUT / "tests" / "java"

_BUILD_CLASSPATH = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath"
_FLAGS = [
    "-Xmx1g",
    # The JVM ends the main thread's stack at this size, and Python 3.14 expects the usual 8 MiB.
    "-Xss8m",
    "-Xrs",  # SIGINT and SIGTERM stay Python's.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-Duser.timezone=UTC",
]
_starting = threading.Lock()


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


@functools.cache
def classpath(project=PROJECT):
    """The compiled `src/` of a folder, then the jars of its `pom.xml`, as a list of paths."""
    for tool in ("java", "javac", "mvn"):
        if not shutil.which(tool):
            pytest.skip(f"the Java oracle needs a JDK (17 or later) and Maven: `{tool}` is not on PATH")
    pom, sources = project / "pom.xml", sorted(project.glob("src/**/*.java"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [pom, *sources])).hexdigest()
    folder = CACHE / "java" / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    listing, classes, built = folder / "jars.txt", folder / "classes", folder / "built"

    def jars():
        return listing.read_text().strip().split(os.pathsep)

    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The jars live in Maven's own repository, which may have been emptied since.
        if not (built.exists() and all(map(os.path.exists, jars()))):
            _run("mvn", "-B", "-q", "-f", pom, _BUILD_CLASSPATH, f"-Dmdep.outputFile={listing}")
            if sources:
                _run("javac", "-proc:none", "-cp", os.pathsep.join(jars()), "-d", classes, *sources)
            built.touch()
        return [str(classes), *jars()]


def start():
    with _starting:
        if jpype.isJVMStarted():
            return
        paths = classpath()
        # The JVM uses SIGSEGV in normal work. Were faulthandler left on, pytest would later put the
        # default handler back, and the next such signal would kill the process.
        faulthandler.disable()
        jpype.startJVM(*_FLAGS, classpath=paths, convertStrings=True, interrupt=False)


@functools.cache
def java(name):
    """A Java class by its full name. Starts the JVM if need be."""
    start()
    return jpype.JClass(name)


def iceberg(name):
    """A class under org.apache.iceberg, such as "exceptions.ValidationException"."""
    return java(f"org.apache.iceberg.{name}")


def java_list(items):
    result = java("java.util.ArrayList")()
    for item in items:
        result.add(item)
    return result


def java_map(properties):
    """Properties as Java wants them: text, with booleans in lower case."""
    result = java("java.util.HashMap")()
    for key, value in (properties or {}).items():
        result.put(key, str(value).lower() if isinstance(value, bool) else str(value))
    return result


def longs(java_array):
    """A Java long[] as a list of plain ints, in one copy."""
    return array.array("q", bytes(memoryview(java_array))).tolist() if len(java_array) else []
