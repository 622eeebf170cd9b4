//! Visits a job's parts in a fixed order, which its copy in another process has too. The jobs that run before it are
//! left out.

use super::*;

impl Job {
    /// Returns the metrics of every step.
    pub fn all_metrics(&mut self) -> Vec<Arc<Metrics>> {
        let mut all_metrics = Vec::from_iter(self.stages().map(|stage| stage.metrics.clone()));
        let pipelines = self.inputs.iter().flat_map(|input| &input.pipelines);
        let pipelines = pipelines.chain(self.operators.iter().map(|operator| &operator.pipeline));
        all_metrics.extend(pipelines.map(|pipeline| pipeline.metrics.clone()));
        all_metrics.extend(self.inputs.iter().map(|input| input.metrics.clone()));
        all_metrics.extend(self.operators.iter().map(|operator| operator.metrics.clone()));
        all_metrics.extend(self.outputs.iter().map(|output| output.metrics.clone()));
        all_metrics
    }

    /// Returns the kernels that only the process which planned the job can run.
    pub fn local_kernels(&mut self) -> impl Iterator<Item = &mut Kernel> {
        self.stages().filter_map(|stage| match &mut stage.kind {
            StageKind::Call(_, call) if call.kernel.body.is_local() => Some(&mut call.kernel),
            _ => None,
        })
    }

    fn stages(&mut self) -> impl Iterator<Item = &mut Stage> {
        let of_inputs = self.inputs.iter_mut().flat_map(|input| {
            let of_clock = input.clock.iter_mut().flat_map(|clock| &mut clock.stages);
            of_clock.chain(input.pipelines.iter_mut().flat_map(|pipeline| &mut pipeline.stages))
        });
        of_inputs.chain(self.operators.iter_mut().flat_map(|operator| {
            let rest = if let OperatorKind::Join(_, rest) = &mut operator.kind { rest.as_mut() } else { None };
            rest.into_iter().chain([&mut operator.pipeline]).flat_map(|pipeline| &mut pipeline.stages)
        }))
    }
}
