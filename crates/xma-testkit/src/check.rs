//! Runs one case and judges it.

use xma_core::ops::CopyInto;
use xma_core::{Error, Result, Stream, Tensor};

use crate::Failure;
use crate::call::{Borrowed, Call, Resident};
use crate::case::{Case, Demand, Operand, Role};
use crate::compare::{compare, tolerance};
use crate::encoding::decode_all;
use crate::given::{Arrays, Given};
use crate::ops::Op;
use crate::scratch::Scratch;

pub(crate) type Open<'a> = &'a (dyn Fn() -> Result<Stream> + Sync);

pub(crate) fn check(op: &Op, case: &Case, seed: u64, stream: &Stream, open: Open<'_>) -> Result<(), Failure> {
    let trial = Trial { op, case, given: Given::draw(case, seed), stream };
    match &case.demand {
        Demand::Results | Demand::Fault(_) => trial.results(),
        Demand::Refusal(argument) => trial.refusal(argument, None),
        Demand::RefusalOfForeign(name) => trial.refusal(name, Some(&open()?)),
        Demand::SurvivesOutOfMemory => trial.out_of_memory(),
        Demand::SharedByThreads => trial.threads(),
        Demand::Replayed => trial.replayed(),
        Demand::Tiled(repeats, names) => trial.tiled(*repeats, names),
        Demand::Custom(check) => check(stream),
    }
}

struct Trial<'a> {
    op: &'a Op,
    case: &'a Case,
    given: Given<'a>,
    stream: &'a Stream,
}

impl<'a> Trial<'a> {
    fn upload_to(&self, stream: &Stream, operand: &'a Operand) -> Result<Resident<'a>> {
        Resident::upload(stream, operand, self.given.optional(&operand.name))
    }

    fn upload(&self) -> Result<Vec<Resident<'a>>> {
        self.case.operands.iter().map(|operand| self.upload_to(self.stream, operand)).collect()
    }

    /// Returns the bytes of each operand's results.
    fn execute(&self, residents: &mut [Resident<'_>], allocations_allowed: usize) -> Result<Vec<Vec<u8>>, Failure> {
        let scratch = Scratch::new(allocations_allowed);
        let stream = self.stream.with_allocator(scratch.clone());
        let call = Call::new(&stream, self.case, residents.iter_mut().map(Resident::borrow).collect::<Result<_>>()?);
        (self.op.run)(&call)?;
        self.judge_faults(&call.into_faults())?;
        self.stream.synchronize()?;
        scratch.check_guards(self.stream)?;
        residents.iter().map(Resident::download).collect()
    }

    fn judge_faults(&self, faults: &[Option<Error>]) -> Result<(), Failure> {
        let Demand::Fault(expected) = self.case.demand else { return Ok(()) };
        let is_expected = |error: &Error| matches!(error, Error::InvalidValue { op, argument, .. } if (*op, *argument) == (self.case.op, expected));
        match (faults.iter().flatten().find(|error| !is_expected(error)), faults.first()) {
            (Some(other), _) => Err(other.clone().into()),
            (None, Some(Some(_))) => Ok(()),
            (None, _) => Err(format!("a bad value in `{expected}` was not reported").into()),
        }
    }

    fn judge(&self, operand: &Operand, bytes: &[u8], references: &Arrays) -> Result<(), Failure> {
        let computed = references.get(&operand.name);
        let mut reference =
            operand.expected.as_ref().or(computed).ok_or(format!("no reference for {operand:?}"))?.clone();
        if operand.role == Role::Accumulator {
            reference.iter_mut().zip(self.given.get(&operand.name)).for_each(|(sum, old)| *sum += old);
        }
        Ok(compare(operand, &decode_all(operand.dtype, bytes), &reference, tolerance(self.case, operand))?)
    }

    fn judge_all(&self, results: &[Vec<u8>]) -> Result<(), Failure> {
        let references = (self.op.reference)(&self.given);
        let outputs = self.case.operands.iter().zip(results).filter(|(operand, _)| operand.role != Role::Input);
        let misses: Vec<_> =
            outputs.filter_map(|(operand, bytes)| self.judge(operand, bytes, &references).err()).collect();
        if misses.is_empty() {
            return Ok(());
        }
        Err(misses.iter().map(Failure::to_string).collect::<Vec<_>>().join("\n      ").into())
    }

    fn results(&self) -> Result<(), Failure> {
        let mut residents = self.upload()?;
        let first = self.execute(&mut residents, usize::MAX)?;
        self.judge_all(&first)?;
        residents.iter_mut().try_for_each(Resident::reset)?;
        let second = self.execute(&mut residents, usize::MAX)?;
        match self.case.operands.iter().zip(first.iter().zip(&second)).find(|(_, (first, second))| first != second) {
            Some((operand, _)) => Err(format!("`{}` has other bits on a second run", operand.name).into()),
            None => Ok(()),
        }
    }

    fn refusal(&self, name: &str, other_stream: Option<&Stream>) -> Result<(), Failure> {
        let upload = |operand: &'a Operand| {
            self.upload_to(other_stream.filter(|_| operand.name == name).unwrap_or(self.stream), operand)
        };
        let mut residents = self.case.operands.iter().map(upload).collect::<Result<Vec<_>>>()?;
        let expected = (self.case.op, name.split('.').next().unwrap_or(name));
        match self.execute(&mut residents, usize::MAX) {
            Err(Failure::Error(Error::InvalidArgument { op, argument, .. })) if (op, argument) == expected => {}
            // Where two tensors disagree, the error names both.
            Err(Failure::Error(Error::InvalidArgument { op, expected, .. }))
                if op == self.case.op && expected.contains(&format!("since `{name}` has")) => {}
            Err(failure) => return Err(failure),
            Ok(_) => return Err(format!("a bad `{name}` was accepted").into()),
        }
        // Forward may have run before backward was refused, but then no gradient was written.
        let has_backward = self.case.operands.iter().any(|operand| operand.name.starts_with('d'));
        for resident in residents.iter().filter(|resident| !has_backward || resident.operand.name.starts_with('d')) {
            if !resident.is_untouched()? {
                return Err(format!("`{}` was written by a call that was refused", resident.operand.name).into());
            }
        }
        Ok(())
    }

    fn out_of_memory(&self) -> Result<(), Failure> {
        let (mut residents, mut allocations_allowed) = (self.upload()?, 0);
        loop {
            match self.execute(&mut residents, allocations_allowed) {
                Err(Failure::Error(Error::OutOfMemory { .. })) if allocations_allowed < 1000 => {
                    allocations_allowed += 1
                }
                outcome => return self.judge_all(&outcome?),
            }
            residents.iter_mut().try_for_each(Resident::reset)?;
        }
    }

    /// Tensors are made on this thread, and used and dropped on others.
    fn threads(&self) -> Result<(), Failure> {
        let uploads = [self.upload()?, self.upload()?, self.upload()?];
        std::thread::scope(|scope| {
            let threads = uploads.map(|mut residents| scope.spawn(move || self.execute(&mut residents, usize::MAX)));
            threads.into_iter().try_for_each(|thread| self.judge_all(&thread.join().map_err(Failure::from_panic)??))
        })
    }

    fn replayed(&self) -> Result<(), Failure> {
        let mut residents = self.upload()?;
        let plain = self.execute(&mut residents, usize::MAX)?;
        if !self.stream.has_graphs() {
            return self.judge_all(&plain);
        }
        let poisoned = self.case.operands.iter().map(|operand| Resident::upload(self.stream, operand, None));
        let mut recorded = poisoned.collect::<Result<Vec<_>>>()?;
        let mut replay = self.stream.capture(|| {
            (self.op.run)(&Call::new(
                self.stream,
                self.case,
                recorded.iter_mut().map(Resident::borrow).collect::<Result<_>>()?,
            ))
        })?;
        for _ in 0..2 {
            recorded.iter_mut().zip(&residents).try_for_each(|(resident, filled)| resident.reset_to(filled))?;
            replay()?;
            let replayed = recorded.iter().map(Resident::download).collect::<Result<Vec<_>, _>>()?;
            Failure::unless(replayed == plain, "a replay gave other bits than plain launches")?;
        }
        Ok(())
    }

    /// The operands are too big for the host to make or read, so each is one tile, repeated on the device.
    fn tiled(&self, repeats: usize, names: &[&str]) -> Result<(), Failure> {
        let repeats_of = |operand: &Operand| if names.contains(&operand.name.as_str()) { repeats } else { 1 };
        let mut tensors = Vec::new();
        for operand in &self.case.operands {
            let (mut shape, tiles) = (operand.shape.clone(), [&[repeats_of(operand)], &operand.shape[..]].concat());
            shape.iter_mut().take(1).for_each(|rows| *rows *= tiles[0]);
            let mut tensor = Tensor::empty(self.stream, operand.dtype, &shape)?;
            let mut tile = self.upload_to(self.stream, operand)?;
            let tile = tile.borrow()?;
            CopyInto::new(tile.view().broadcast_to(&tiles)?, tensor.view_mut().reshape(&tiles)?).run(self.stream)?;
            tensors.push(tensor);
        }
        let views = self.case.operands.iter().zip(&mut tensors).map(|(operand, tensor)| match operand.role {
            Role::Input => Borrowed::Input(tensor.view()),
            _ => Borrowed::Output(tensor.view_mut()),
        });
        (self.op.run)(&Call::new(self.stream, self.case, views.collect()))?;
        let mut references = (self.op.reference)(&self.given);
        for (_, sum) in references.iter_mut().filter(|(name, _)| !names.contains(&name.as_str())) {
            sum.iter_mut().for_each(|value| *value *= repeats as f64);
        }
        for (operand, tensor) in
            self.case.operands.iter().zip(&tensors).filter(|(operand, _)| operand.role != Role::Input)
        {
            let (tiles, mut bytes) = (repeats_of(operand), vec![0; operand.len() * operand.dtype.size()]);
            for tile in [0, tiles / 2, tiles - 1] {
                tensor.view().reshape(&[tiles, operand.len()])?.select(0, tile)?.read_bytes(&mut bytes)?;
                self.judge(operand, &bytes, &references).map_err(|miss| format!("in tile {tile}, {miss}"))?;
            }
        }
        Ok(())
    }
}
