"""Values at the boundary with user code: conversion, nesting, sharing and ownership."""
